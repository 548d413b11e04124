"""`--kg-shard`: which of a run's tests are one piece's, and what its receipt says of the whole."""

from collections.abc import Sequence

import pytest

from kernelgate._plugin.items import CheckItem
from kernelgate.receipts._digest import Json, plan_digest, sha256_of


def piece_of(items: Sequence[pytest.Item], index: int, count: int) -> list[pytest.Item]:
    """Kernels are dealt out in the order of their ids, and so are the files of the other tests."""
    kernels = {item.kernel_id for item in items if isinstance(item, CheckItem)}
    files = {_group(item) for item in items if not isinstance(item, CheckItem)}
    own = {*sorted(kernels)[index - 1 :: count], *sorted(files)[index - 1 :: count]}
    return [item for item in items if _group(item) in own]


def describe_piece(
    index: int, count: int, checks: Sequence[CheckItem], kernels: Sequence[Json], tree: Json, *, deep: bool
) -> Json:
    """`checks` and `kernels` are those of all the pieces."""
    planned = {kernel["id"] for kernel in kernels}
    pins = {(name, digest) for kernel in kernels for name, _, digest in kernel["pins"]}
    for declaration in tree.get("declarations", ()):
        if any(kernel["id"] in planned for kernel in declaration["kernels"]):
            pins.update(declaration["files"].items(), declaration["settings"].items())
    return {
        "index": index,
        "count": count,
        "plan": plan_digest((check.nodeid for check in checks), deep=deep),
        "sources": sha256_of(ascii(sorted(pins)).encode()),
    }


def _group(item: pytest.Item) -> str:
    return item.kernel_id if isinstance(item, CheckItem) else item.nodeid.partition("::")[0]
