"""Define and read the command-line options."""

import argparse
import contextlib
import math
import os
import shlex
from collections.abc import Callable
from typing import Any

import pytest

from kernelgate._catalog import DEFAULT_SEED

# JSON numbers are exact up to here.
_SEED_LIMIT = 2**53
_MOST_SHARDS = 10_000
_MOST_WORKERS = 256
# pytest's options that list things in place of running tests.
_LISTING = "help version collectonly setuponly setupplan showfixtures show_fixtures_per_test markers cacheshow"
#: The path that the arguments seem to name, and a function that puts its receipt back.
WITHDRAWN = pytest.StashKey[tuple[str, Callable[[], object]]]()


def _seed(text: str) -> int:
    if text == "random":
        return int.from_bytes(os.urandom(4))
    if not text.isdecimal() or int(text) >= _SEED_LIMIT:
        raise argparse.ArgumentTypeError(f"{text!r} is not 'random' or a whole number below 2^53")
    return int(text)


def _seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return value


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MOST_WORKERS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {_MOST_WORKERS}")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count) <= _MOST_SHARDS):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not I/N with I from 1 to N, such as 2/4 (N up to {_MOST_SHARDS})"
        )
    return int(index), int(count)


# Many projects define these names themselves, so each is ours only when it is free.
_WITH_SHORT_FORMS: dict[str, dict[str, Any]] = {
    "backend": {
        "action": "append",
        "metavar": "NAME",
        "help": "run only on these backends, and fail if one has no device; the default is each backend that has one",
    },
    "device": {
        "action": "append",
        "metavar": "CHOICE",
        "help": "a device's index or a part of its name, as it is or as BACKEND=CHOICE",
    },
    "receipt": {"metavar": "PATH", "help": "write the receipt to this file"},
}


def add(parser: pytest.Parser) -> None:
    group = parser.getgroup("kernelgate")
    for name, settings in _WITH_SHORT_FORMS.items():
        group.addoption(f"--kg-{name}", **settings | {"help": f"{settings['help']} (also --{name}, if that is free)"})
    group.addoption(
        "--kg-seed", type=_seed, metavar="N", help=f"the inputs' seed, or 'random' (default: {DEFAULT_SEED})"
    )
    group.addoption(
        "--kg-timeout",
        type=_seconds,
        default=30.0,
        metavar="SECONDS",
        help="the longest that one launch may take (default: 30)",
    )
    group.addoption("--kg-deep", action="store_true", help="also run the slow checks that suit a nightly job")
    group.addoption(
        "--kg-deep-seconds",
        type=_seconds,
        default=30.0,
        metavar="SECONDS",
        help="how long --kg-deep searches for each kernel (default: 30)",
    )
    group.addoption(
        "--kg-no-advice",
        action="store_true",
        help="do not look for a declaration under which a failing kernel passes, which can take a minute",
    )
    group.addoption(
        "--kg-workers",
        type=_count,
        metavar="N",
        help="how many checks may run at once without -n (default: one for each core, up to 12)",
    )
    group.addoption("--kg-in-process", action="store_true", help="run checks without a worker, as --pdb does")
    group.addoption("--kg-shard", type=_shard, metavar="I/N", help="run shard I of N; `kernelgate verify` joins them")
    group.addoption("--kg-changed", metavar="REV", help="run only the kernels that the changes since REV affect")
    group.addoption("--kg-share-gpus", action="store_true", help="let a collective's ranks share GPUs that are too few")
    group.addoption("--kg-torchrun", action="store_true", help="run collectives on the processes of this torchrun job")
    # `kernelgate replay`'s own: a JSON list of the checks to keep.
    group.addoption("--kg-replay-plan", help=argparse.SUPPRESS)
    parser.addini("kg_receipts", "the folder for receipts that --receipt does not name", default=".kernelgate/receipts")


def add_short_forms(parser: pytest.Parser, args: list[str]) -> None:
    """Add the short forms that are used and free. Only those, since a later conftest.py may define the others."""
    taken = {
        name for group in (*parser._groups, parser._anonymous) for option in group.options for name in option.names()
    }
    used = {argument.partition("=")[0] for argument in map(str, args)}
    for name, settings in _WITH_SHORT_FORMS.items():
        if f"--{name}" in used - taken:
            parser.getgroup("kernelgate").addoption(f"--{name}", dest=f"kg_{name}", **settings)


def runs_nothing(options: argparse.Namespace) -> bool:
    """Tell whether pytest was asked only to list something."""
    return any(getattr(options, name, None) for name in _LISTING.split())


def withdraw_receipt(config: pytest.Config) -> None:
    """Move aside the receipt that the arguments seem to name, before pytest has parsed them."""
    early = getattr(config, "known_args_namespace", None)
    if early is None or runs_nothing(early):
        return
    words = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *invocation(config)[0]]
    if any(word.startswith(("--receipt", "--kg-receipt")) for word in words):
        from kernelgate.receipts._format.withdrawal import named_in, withdraw

        if named := named_in(words, "--kg-receipt")[0] or named_in(words, "--receipt")[0]:
            config.stash[WITHDRAWN] = (named, withdraw(config.invocation_params.dir / named))


def settle_receipt(config: pytest.Config, *, is_ours: bool) -> None:
    """Withdraw the receipt that this process will write. Put back any other that was withdrawn."""
    named = config.getoption("kg_receipt") if is_ours and not runs_nothing(config.option) else None
    guessed, put_back = config.stash.get(WITHDRAWN, (named, None))
    if put_back and guessed != named:
        with contextlib.suppress(OSError):
            put_back()
    if named is not None:
        from kernelgate.receipts._format.withdrawal import withdraw

        withdraw(config.invocation_params.dir / named)


def named_backends(config: pytest.Config) -> list[str]:
    listed = config.getoption("kg_backend") or []
    return list(dict.fromkeys(name.strip() for text in listed for name in text.split(",")))


def invocation(config: pytest.Config) -> tuple[tuple[str, ...], str]:
    """Return pytest's arguments, and the folder that it started in."""
    return tuple(map(str, config.invocation_params.args)), str(config.invocation_params.dir)


def any_given(config: pytest.Config) -> bool:
    """Tell whether an option shows that the run is meant to check kernels."""
    return config.getoption("kg_deep") or any(
        config.getoption(f"kg_{name}") is not None for name in (*_WITH_SHORT_FORMS, "seed", "shard", "changed")
    )
