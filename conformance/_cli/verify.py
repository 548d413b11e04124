"""`kernelgate verify`: decide whether receipts are enough to merge on.

It exits 0 when every receipt is intact, passed and fresh, and together they cover every declared kernel as the policy
and --require ask. It exits 1 otherwise, with the cause on the first line. It exits 2 for a mistake in the policy, or a
receipt that cannot be read. Run it in the folder of the policy's pyproject.toml, or below it.

A check counts if it ended as pass, known or n/a, and its controls were caught. Gate 3 applies to every kernel, so there
n/a does not count. A check that is unproven or not run blocks, unless a waiver excuses it or another receipt has what
was not run. If no run collected a file, waive each of its kernels, or `FILE::*` if a loop or a helper declares them.

The policy is the table [tool.kernelgate.policy]. Its `backends` and `chips` say where the gates must run, `gates` asks
for fewer than five, and `require` adds words as --require does. `paths` and `exclude` choose the declaring files,
`external` allows sources outside the repository, and `signers` names a file as --signers does. `require_race_check`
refuses a gate 2 whose check for races is not complete. Each of its `waivers` has a `kernel` and a `reason`, and perhaps
`gate`, `backend`, `chip`, `variant`, `outcome` and `until`.

--require takes backends, chips and gates (4, gate4 or sums), and adds to what the policy asks:

- Words that are joined by colons are one requirement, and all other words together are another.
- A requirement that names no gate asks for all five.
- A kernel that is declared for none of the named backends still needs all the gates for each of its sources.
- In a project with no policy, a kernel that has a named backend or chip needs no run of its other sources.
- Naming a backend or chip for which no kernel is declared fails.

Use --no-policy for a partial run, or for a lone receipt of identity, dumps or fabric in a project that has a policy. A
missing shard fails even then.

The file of --signers is OpenSSH's (see ALLOWED SIGNERS in `man ssh-keygen`), and its dates are compared with today's.

A receipt may have other spacing or key order, CRLF, a BOM, UTF-16, or a Markdown fence or quote. It cannot be read if
it is cut short, of a newer version, larger than 256 MiB or nested more than 32 deep, has a key twice, or does not fit
the schema.

This imports none of the working tree's code, and runs nothing that a receipt names. It runs git, and ssh-keygen for a
signed receipt. With --policy-from it may import the base revision's declarations.
"""

import argparse
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelgate._cli.output import print_error, print_lines
from kernelgate._cli.receipt_io import read_receipt
from kernelgate._collector import collector_paused
from kernelgate._project.policy import Policy, policy_at, policy_in_tree, read_signers
from kernelgate._project.requirements import Requirement, list_gates, on_named_targets, requirements_in
from kernelgate._project.settings import InputError, Project, find_project
from kernelgate._project.waivers import Waivers
from kernelgate._verify.acceptance import Weakenings
from kernelgate._verify.coverage import Coverage, Target
from kernelgate._verify.evidence import Evidence
from kernelgate._verify.freshness import check_freshness
from kernelgate._verify.integrity import check_integrity
from kernelgate._verify.moved_policy import follow_moves
from kernelgate._verify.passing import check_passed
from kernelgate._verify.policy_changes import relaxations, unrun_sources
from kernelgate._verify.problems import Problem, Question
from kernelgate._verify.receipt import Receipt
from kernelgate._verify.report import VerifyReport
from kernelgate._verify.shards import check_shards
from kernelgate._verify.weakenings import weakened_contracts
from kernelgate.receipts._compare.changes import Change, regression


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("receipts", nargs="*", type=Path, metavar="RECEIPT")
    parser.add_argument(
        "--require",
        action="append",
        default=[],
        metavar="WORDS",
        help="more backends, gates and chips that every declared kernel needs, as in cuda,opencl or gate5:sm_80",
    )
    parser.add_argument(
        "--within",
        action="append",
        default=[],
        type=Path,
        metavar="PATH",
        help="without a policy, require only the kernels that are declared in this file or folder",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--policy-from",
        metavar="REV",
        help="take the policy from this git revision, and fail if a contract or the policy is weaker than there",
    )
    source.add_argument(
        "--no-policy", action="store_true", help="ignore the policy, and require only what --require names"
    )
    parser.add_argument(
        "--accept",
        action="append",
        default=[],
        metavar="NAMES",
        help="as a maintainer, accept these weakenings that --policy-from has named",
    )
    parser.add_argument(
        "--signers", type=Path, metavar="FILE", help="require signatures by the keys in this allowed-signers file"
    )
    parser.add_argument(
        "--trusted",
        action="append",
        default=[],
        type=Path,
        metavar="RECEIPT",
        help="a receipt that this job made itself, and that needs no signature",
    )
    parser.add_argument("--all", action="store_true", help="show long lists in full")
    # For the GitHub Action: a file to which the names of the unaccepted weakenings are written, one on each line.
    parser.add_argument("--weakenings-to", type=Path, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    with collector_paused():
        return _verify(arguments, Path.cwd())


def _verify(arguments: argparse.Namespace, here: Path) -> int:
    paths = list(dict.fromkeys([*arguments.receipts, *arguments.trusted]))
    if not paths:
        raise InputError("verify needs a receipt")
    required = requirements_in(arguments.require, "--require")
    revision = arguments.policy_from
    if arguments.accept and revision is None:
        raise InputError("--accept is for the weakenings that --policy-from finds")
    tree_policy = None if arguments.no_policy else policy_in_tree(here)
    policy = tree_policy if revision is None else policy_at(revision, here)
    if policy and arguments.within:
        raise InputError(f"--within cannot narrow the policy in {policy.name}; set its paths, or give --no-policy")
    receipts = list(_read(paths, {path.resolve() for path in arguments.trusted}, here))
    if not receipts:
        return 2
    if policy is None and not arguments.no_policy:
        _refuse_unseen_policy(receipts, revision, here)
    policy = policy or _default_policy(arguments, required, receipts, here)
    moved, weakenings = None, None
    if revision is not None and policy:
        weakenings = Weakenings(revision, (name for names in arguments.accept for name in names.split(",")))
        moved = follow_moves(policy, tree_policy, revision)
        policy = moved.policy
        weakenings.add(_relaxed(policy, tree_policy, receipts))
        if weakenings.accepted_count and not weakenings.problems:
            policy = tree_policy or _default_policy(arguments, required, receipts, here)
    signers = _signers(policy, arguments.signers)

    check_integrity(receipts, signers)
    check_shards(receipts)
    check_freshness(receipts)
    evidence = Evidence(receipts, policy.root if policy else here)
    waivers = Waivers(policy.waivers, tree_policy.waivers if tree_policy else ()) if policy else None
    for receipt in receipts:
        check_passed(receipt, evidence, waivers, needs_race_check=policy is not None and policy.requires_race_check)
    coverage, description = None, ""
    if policy and waivers:
        coverage, description = _check_coverage(policy, required, evidence, waivers)
        if revision is not None and not policy.name:
            unused = ", so the one here does not count yet" if tree_policy else ""
            coverage.notes.append(f"{revision} has no policy{unused}")
        elif policy is tree_policy and not evidence.by_receipt:
            coverage.notes.append("none of these is a run of the gates; --no-policy verifies them by themselves")
    if weakenings and moved and coverage and _know_the_tree(receipts, coverage):
        weakenings.add(weakened_contracts(revision, moved, receipts))
        weakenings.is_complete = True

    if arguments.weakenings_to and weakenings:
        arguments.weakenings_to.write_text("\n".join(weakenings.unaccepted))
    report = VerifyReport(receipts, coverage, weakenings, in_full=arguments.all)
    unreadable = len(paths) - len(receipts)
    print_lines(report.lines(description, needs_signatures=bool(signers), unreadable=unreadable))
    if unreadable:
        return 2
    return 1 if report.problems else 0


def _relaxed(base: Policy, head: Policy | None, receipts: Sequence[Receipt]) -> list[Change]:
    """List what the working tree's policy no longer asks. Once merged, that would let a later change through."""
    sentences = relaxations(base if base.name else None, head)
    if head:
        sentences += unrun_sources(base, head, [each for receipt in receipts for each in receipt.contracts.values()])
    return [regression("policy relaxed", sentence) for sentence in sentences]


def _know_the_tree(receipts: Sequence[Receipt], coverage: Coverage) -> bool:
    """Tell whether the receipts say what the tree declares. If not, they fail, and kernels would look lost."""
    doubts = (Question.INTACT, Question.SIGNED, Question.FRESH)
    return coverage.knows_all_kernels and not any(
        each.question in doubts for receipt in receipts for each in receipt.problems
    )


def _signers(policy: Policy | None, file: Path | None) -> dict[str, str]:
    """Return the text of each allowed-signers file that applies, by its name in messages."""
    signers = {}
    if policy and policy.signers:
        signers[policy.signers] = policy.allowed_signers
    if file is not None:
        signers[f"--signers={file}"] = read_signers(file)
    return signers


def _read(paths: Sequence[Path], trusted: set[Path], here: Path) -> Iterator[Receipt]:
    """Yield the receipts that can be read, and print why each other cannot."""
    for path in paths:
        try:
            statement, envelope = read_receipt(path)
        except InputError as error:
            print_error(error)
            continue
        receipt = Receipt(str(path), statement, envelope, is_trusted=path.resolve() in trusted)
        receipt.locate(here)
        yield receipt


def _run_folders(receipts: Sequence[Receipt]) -> list[Path]:
    return [receipt.root for receipt in receipts if receipt.root and receipt.gates_run]


def _refuse_unseen_policy(receipts: Sequence[Receipt], revision: str | None, here: Path) -> None:
    """Raise `InputError` if a receipt's own folder has a policy. A merge gate in another would require nothing."""
    for root in sorted(set(_run_folders(receipts)) - {here}):
        policy = policy_in_tree(root) if revision is None else policy_at(revision, root)
        if policy:
            advice = f"verify it in {os.path.relpath(root)}, or give --no-policy"
            raise InputError(f"a receipt's project has a policy in {policy.name}, which does not apply here; {advice}")


def _default_policy(
    arguments: argparse.Namespace, required: Sequence[Requirement], receipts: Sequence[Receipt], here: Path
) -> Policy | None:
    """Make the empty policy for a project that has none. It covers the outermost folder that is involved."""
    within, is_asked = arguments.within, bool(required or arguments.within or arguments.policy_from is not None)
    if not is_asked and (arguments.no_policy or not any(receipt.gates_run for receipt in receipts)):
        return None
    main = None if required and arguments.no_policy else on_named_targets(Requirement(), required)
    top = min([here, find_project(here).root, *_run_folders(receipts)], key=lambda folder: len(folder.parts))
    for path in within:
        if not os.path.exists(path) or not path.resolve().is_relative_to(top):
            raise InputError(f"--within={path}: the project has no such file or folder")
    paths = tuple(path.resolve().relative_to(top).as_posix() for path in within)
    return Policy("", top, main=main, paths=paths or (".",))


def _check_coverage(
    policy: Policy, required: Sequence[Requirement], evidence: Evidence, waivers: Waivers
) -> tuple[Coverage, str]:
    """Check the receipts against a policy and `--require`. Return the result, and a line on what was required."""
    requirements = list(dict.fromkeys((*policy.requirements, *required)))
    origins = " and ".join(filter(None, (policy.name, "--require" if required else ""))) or "default"
    chips, redefined = _required_chips(requirements, policy, origins)
    coverage = Coverage(policy, requirements, chips, evidence, waivers)
    coverage.check()
    coverage.problems += redefined
    parts = list(map(str, requirements))
    if policy.main and not policy.main.targets:
        parts[0] = f"{list_gates(policy.main.gates)} of each source"
    if policy.paths != (".",):
        parts.append(f"in {', '.join(policy.paths)}")
    if policy.exclude:
        parts.append(f"not in {', '.join(policy.exclude)}")
    return coverage, f"asked by {origins}: {'; '.join(parts)}"


def _required_chips(
    requirements: Sequence[Requirement], policy: Policy, origins: str
) -> tuple[dict[str, Target], list[Problem]]:
    """Return the required chips by name, and a problem for each whose limits in the tree are not the policy's."""
    names = [name for requirement in requirements for name in requirement.chips]
    if not names:
        return {}, []
    from kernelgate._project.chips import find_chip, known_chips

    in_tree = known_chips(find_project(policy.root))
    in_policy = known_chips(Project(policy.root, policy.name, policy.settings)) if policy.name else in_tree
    try:
        chips = {name: find_chip(name, in_tree | in_policy) for name in names}
    except InputError as error:
        raise InputError(f"{origins}: what is required must be a backend, a gate or a chip: {error}") from None
    redefined = [
        Problem(Question.ENOUGH, chip.name, f"the limits of {chip.name} here are not those of {policy.name}")
        for chip in chips.values()
        if in_tree.get(chip.name) != chip
    ]
    return {name: Target(chip.backend, chip.name, chip.target) for name, chip in chips.items()}, redefined
