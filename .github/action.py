"""The main step of action.yml. Each input is the environment variable KG_ and its name."""

import contextlib
import fnmatch
import glob
import io
import json
import os
import re
import secrets
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelgate._cli.main import main as kernelgate_main
from kernelgate._project.approvals import accepted_by_reviewers, event
from kernelgate._project.git import commit_of
from kernelgate._project.settings import InputError
from kernelgate.receipts._render.budget import fitting
from kernelgate.receipts._render.escaping import code, fenced, for_log, one_line

# GitHub drops a step's summary that is larger than 1 MiB.
_SUMMARY_BYTES = 1_000_000
_VERIFY_LINES = 200
_WORK = Path(os.environ["RUNNER_TEMP"], "kernelgate")


def main() -> int:
    command, name = _input("command"), _input("name")
    try:
        if command not in ("gates", "verify"):
            raise InputError(f"command is gates or verify, not {command!r}")
        if not re.fullmatch(r"\w[\w.+-]*", name):
            raise InputError(f"name takes letters, digits and _.+-, not {name!r}")
        folder = _WORK / command / name
        folder.mkdir(parents=True, exist_ok=True)
        _append("GITHUB_OUTPUT", f"folder={folder}")
        return _gates(folder / f"{name}.json") if command == "gates" else _verify(folder)
    except InputError as error:
        _annotate("error", str(error))
        return 2


def _gates(receipt: Path) -> int:
    """Run pytest, and put its receipt in the job's summary."""
    command = [sys.executable, "-m", "pytest", f"--kg-receipt={receipt}", *_arguments()]
    receipt.unlink(missing_ok=True)
    # A compiler's message must not be taken for a workflow command.
    token = secrets.token_hex(16)
    print(f"::stop-commands::{token}", flush=True)
    status = subprocess.run(command, stderr=subprocess.STDOUT, check=False).returncode
    print(f"\n::{token}::", flush=True)
    if not receipt.is_file():
        _annotate("error", f"pytest exited {status} and left no receipt")
        return 1
    with contextlib.chdir(receipt.parent):
        _summarise([_kernelgate("show", "--markdown", f"--html={receipt.stem}.html", receipt.name)[1]])
    return 1 if status else 0


def _verify(folder: Path) -> int:
    """Verify the committed receipts and those that other jobs made, and write the job's summary."""
    problems = list(_unsuccessful_jobs())
    base = _fetched(_base()) if _input("base") else None
    committed = []
    for pattern in _lines("receipts"):
        matches = _matching(pattern)
        if not matches:
            problems.append(f"no receipt matches {pattern}")
        committed += matches
    made = sorted((_WORK / "downloaded").rglob("*.json"))
    receipts = [*committed, *map(str, made)]
    blocks = []
    if receipts:
        flags = _arguments()
        if any(flag.startswith("--ac") for flag in flags):
            raise InputError("args cannot accept a weakening; a maintainer does that in an approving review")
        if base:
            flags.append(f"--policy-from={base}")
        flags += [f"--trusted={path}" for path in made if _is_trusted(path)]
        with tempfile.NamedTemporaryFile("r") as weakenings:
            status, answer = _kernelgate("verify", "--all", *flags, f"--weakenings-to={weakenings.name}", *receipts)
            names = weakenings.read().split()
        if names:
            accepted = {name: who for name, who in _accepted().items() if name in names}
            blocks += _acceptance(names, accepted)
            if accepted:
                status, answer = _kernelgate("verify", "--all", f"--accept={','.join(accepted)}", *flags, *receipts)
        print(for_log(answer))
        if status:
            problems.append(f"kernelgate verify exited {status}")
        blocks.append(_excerpt(answer))
        if base:
            blocks += _diffs(committed, base, folder)
        status, shown = _kernelgate("show", "--markdown", f"--html={folder / 'report.html'}", *receipts)
        if status != 2:
            blocks.append(shown)
    else:
        problems.append("there is no receipt to verify")
    for problem in problems:
        _annotate("error", problem)
    heading = "# ❌ kernelgate blocks this change" if problems else "# ✅ kernelgate verified this change"
    _summarise([heading, "\n".join(f"- {code(problem)}" for problem in problems), *blocks])
    return 1 if problems else 0


def _base() -> str:
    """Return the commit that the change would be merged into.

    GitHub checks out its own merge of a pull request, whose first parent may be newer than the event's `base.sha`.
    """
    given, pull_request = _input("base"), event().get("pull_request")
    is_from_event = pull_request["base"]["sha"] == given if pull_request else not event()
    # The commit itself names its parents, even where a shallow clone lacks them.
    header = _git("cat-file", "commit", "HEAD").stdout.partition(b"\n\n")[0].decode(errors="replace")
    parents = re.findall(r"^parent (\w+)$", header, re.MULTILINE)
    head = _git("rev-parse", "HEAD").stdout.decode().strip()
    # The first parent of any other merge is whatever its author chose.
    is_githubs_merge = (
        len(parents) == 2
        and parents[1] != given
        and os.environ.get("GITHUB_SHA", head) == head
        and os.environ.get("GITHUB_EVENT_NAME", "pull_request") in ("pull_request", "pull_request_review")
        and head != (pull_request or {}).get("head", {}).get("sha")
    )
    return parents[0] if is_from_event and is_githubs_merge else given


def _accepted() -> dict[str, str]:
    try:
        return accepted_by_reviewers(_input("token"))
    except InputError as error:
        _annotate("warning", str(error))
        return {}


def _acceptance(names: Sequence[str], accepted: dict[str, str]) -> Iterator[str]:
    """Yield the summary's blocks on who accepted which weakening, and on how to accept the others."""
    if accepted:
        yield "\n".join(f"- ⚠️ {code(who)} accepted the weakening {code(name)}" for name, who in accepted.items())
    if rest := [name for name in names if name not in accepted]:
        yield "To accept what is weaker, a maintainer approves this change with this line, and runs the job again:"
        yield fenced([f"kernelgate accept {' '.join(rest)}"])


def _matching(pattern: str) -> list[str]:
    """Return the files that a pattern names, spelt so that none can pass for an option."""
    matches = [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True))
    return [os.path.join(".", match) if match.startswith("-") else match for match in matches]


def _excerpt(output: str) -> str:
    lines = output.splitlines()
    if len(lines) > _VERIFY_LINES:
        lines = [*lines[:_VERIFY_LINES], "... the job's log has the rest"]
    return fenced(lines)


def _unsuccessful_jobs() -> Iterator[str]:
    """Describe each needed job that did not succeed. GitHub itself counts a skipped job as a pass."""
    try:
        results = {job: state["result"] for job, state in json.loads(_input("needs")).items()}
    except (ValueError, AttributeError, KeyError, TypeError):
        raise InputError("verify takes needs: ${{ toJSON(needs) }}") from None
    yield from (f"the job {job} ended as {result}" for job, result in results.items() if result != "success")


def _is_trusted(receipt: Path) -> bool:
    return any(fnmatch.fnmatchcase(receipt.stem, pattern) for pattern in _lines("trusted"))


def _fetched(revision: str) -> str:
    """Return a revision's commit, fetching it if need be. A default checkout has only the head commit."""
    with contextlib.suppress(InputError):
        return commit_of(revision, Path.cwd())
    is_shallow = _git("rev-parse", "--is-shallow-repository").stdout.strip() == b"true"
    depth = ["--depth=1"] if is_shallow else []
    fetch = _git("fetch", "--no-tags", *depth, "--end-of-options", "origin", revision)
    if fetch.returncode:
        raise InputError(f"the base {revision} cannot be fetched: {fetch.stderr.decode(errors='replace').strip()}")
    return commit_of("FETCH_HEAD", Path.cwd())


def _diffs(committed: Sequence[str], base: str, folder: Path) -> Iterator[str]:
    """Yield each receipt's diff against the base. What must block has done so in verify, so the rest only warns."""
    for receipt in committed:
        earlier = _git("cat-file", "blob", f"{base}:./{os.path.relpath(receipt)}")
        if earlier.returncode:
            yield f"{code(receipt)} is not in the base commit, so its figures were not compared."
            continue
        copy = folder / f"base-{Path(receipt).name}"
        copy.write_bytes(earlier.stdout)
        status, text = _kernelgate("diff", "--markdown", f"--policy-from={base}", str(copy), receipt)
        copy.unlink()
        if status:
            _annotate("warning", f"{receipt} has regressions against the base commit; see the job's summary")
        yield fenced(text.splitlines()) if status == 2 else text


def _kernelgate(*arguments: str) -> tuple[int, str]:
    """Run a command, and return its status and output. With status 2, the output includes stderr."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            status = kernelgate_main(arguments)
        except SystemExit:
            # Bad usage, or --help, which exits 0 having verified nothing.
            status = 2
    if status == 2:
        return status, out.getvalue() + errors.getvalue()
    return status, out.getvalue()


def _git(*arguments: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", *arguments], capture_output=True, check=False)


def _input(name: str) -> str:
    return os.environ.get(f"KG_{name.upper()}", "").strip()


def _arguments() -> list[str]:
    try:
        return shlex.split(_input("args"))
    except ValueError as error:
        raise InputError(f"args cannot be split: {error}") from None


def _lines(name: str) -> list[str]:
    return [line.strip() for line in _input(name).splitlines() if line.strip()]


def _annotate(level: str, message: str) -> None:
    print(f"::{level} title=kernelgate::{for_log(one_line(message)).replace('%', '%25')}")


def _summarise(blocks: Sequence[str]) -> None:
    shown = fitting(blocks, _SUMMARY_BYTES)
    if len(shown) < len(blocks):
        shown.append("The rest does not fit here.")
    _append("GITHUB_STEP_SUMMARY", "\n\n".join(shown))


def _append(variable: str, text: str) -> None:
    with open(os.environ[variable], "a", encoding="utf-8") as file:
        file.write(text + "\n")


if __name__ == "__main__":
    sys.exit(main())
