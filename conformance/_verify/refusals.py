"""Find the edge shapes that a launcher has begun to refuse, which narrows `dims` without saying so."""

import ast
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from kernelgate._verify.base_contracts import BaseRevision, Refusals
from kernelgate.receipts._compare.changes import Change, regression
from kernelgate.receipts._format.contracts import Contract
from kernelgate.receipts._format.rows import CheckRow
from kernelgate.receipts._text import abridged

_MOST_SHAPES = 3
_READS_SETTINGS = re.compile(r"\b(environb?|getenvb?|argv|addoption|getoption|getini)\b")


class Launcher(NamedTuple):
    """A kernel before and after a change, with its checks in each side's receipts."""

    before: Contract
    after: Contract
    old_checks: Sequence[CheckRow]
    checks: Sequence[CheckRow]


def reads_settings(code: Iterable[str]) -> bool:
    """Tell whether Python code mentions the environment or the command line, which no receipt pins."""
    return any(map(_READS_SETTINGS.search, code))


def new_refusals(
    launchers: Sequence[Launcher], base: BaseRevision, may_refuse_more: Callable[[Contract], bool]
) -> Iterator[Change]:
    """Yield each kernel that refuses a shape which the base took.

    The base's receipts tell, or else its launcher. Where neither can, `may_refuse_more` decides.
    """
    doubtful = []
    for launcher in launchers:
        unmatched = []
        for check in launcher.checks:
            if not check.metrics.refused or check.backend not in launcher.before.options:
                continue
            if (is_worse := _refuses_more(check, launcher)) is None:
                unmatched.append(check)
            elif is_worse:
                yield _weakening(launcher, "")
                break
        else:
            if unmatched:
                doubtful.append((launcher, unmatched))
    asked = {launcher.before.id: _by_old_variant(launcher, checks) for launcher, checks in doubtful}
    taken = base.taken(asked)
    for launcher, checks in doubtful:
        key = launcher.before.id
        answers = taken.get(key, {})
        is_unknown = any(each not in answers for shapes in asked[key].values() for each in shapes)
        # An earlier release counted the shapes, and did not list them.
        is_unknown |= not all(check.metrics.refused_shapes for check in checks)
        if lost := sorted(shape for shape, is_taken in answers.items() if is_taken):
            yield _weakening(launcher, f", and the base took {abridged(lost, _MOST_SHAPES, '; ')}")
        elif is_unknown and may_refuse_more(launcher.after):
            yield _weakening(launcher, ", and only a committed receipt could show that the base did")


def _weakening(launcher: Launcher, more: str) -> Change:
    count = max(check.metrics.refused for check in launcher.checks)
    return regression("more shapes refused", f"its launcher now refuses {count} edge shapes{more}").of(
        launcher.after.id
    )


def _refuses_more(check: CheckRow, launcher: Launcher) -> bool | None:
    """Compare a check with the same one in the base's receipts. Return None if they cannot tell."""
    before, after = launcher.before, launcher.after
    place = (check.gate, check.backend, check.variant)
    old = [each.metrics for each in launcher.old_checks if (each.gate, each.backend, each.variant) == place]
    if not old:
        return None
    # With more sizes to try there are more to refuse.
    if (before.served, before.dims) != (after.served, after.dims):
        return None
    if check.metrics.refused_shapes and all(each.refused_shapes for each in old):
        return not set(check.metrics.refused_shapes) <= {shape for each in old for shape in each.refused_shapes}
    return check.metrics.refused > max(each.refused for each in old)


def _by_old_variant(launcher: Launcher, checks: Sequence[CheckRow]) -> Refusals:
    """Return, for each of the base's variants, the shapes that all of its successors refuse."""
    refused: dict[str, set[str]] = {check.variant or "": set() for check in launcher.checks}
    for check in checks:
        refused[check.variant or ""].update(check.metrics.refused_shapes)
    found = {}
    for old in launcher.before.variants or [""]:
        successors = [shapes for new, shapes in refused.items() if set(old.split("-")) <= set(new.split("-"))]
        if shapes := set.intersection(*(successors or refused.values())):
            found[old] = sorted(shapes)
    return found


def refusal_code(modules: Iterable[str], other_kernels: set[str]) -> set[str]:
    """Return the code that decides on a refusal: the statements that lead up to one, and all that they name."""
    statements: list[ast.stmt] = []
    for text in modules:
        with contextlib.suppress(SyntaxError, ValueError):
            statements += ast.parse(text).body
    uses = {statement: set(re.findall(r"\w+", _code(statement))) for statement in statements}
    # Another kernel's launcher matters only if something calls it.
    apart = other_kernels.difference(*(names - _defined(each) for each, names in uses.items()))
    statements = [each for each in statements if not (isinstance(each, ast.FunctionDef) and each.name in apart)]
    refusing = {"Refused"}
    while more := {name for each in statements if uses[each] & refusing for name in _defined(each)} - refusing:
        refusing |= more
    found = set()
    for function in (node for each in statements for node in ast.walk(each) if isinstance(node, ast.FunctionDef)):
        body = [ast.unparse(each) for each in function.body[bool(ast.get_docstring(function)) :]]
        if places := [index for index, line in enumerate(body) if refusing.intersection(re.findall(r"\w+", line))]:
            found.add("\n".join([*map(ast.unparse, function.args.defaults), *body[: places[-1] + 1]]))
    while True:
        named = set(re.findall(r"\w+", "\n".join(found))) - refusing
        if not (needed := {_code(each) for each in statements if _defined(each) & named} - found):
            return found
        found |= needed


def _code(statement: ast.stmt) -> str:
    """Write a statement without its comments, and a function without the decorator that declares it."""
    if isinstance(statement, ast.FunctionDef):
        return "\n".join(map(ast.unparse, (statement.args, *statement.body)))
    return ast.unparse(statement)


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    nodes = list(ast.walk(statement))
    aliases = {node.asname for node in nodes if isinstance(node, ast.alias) and node.asname}
    return aliases | {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
