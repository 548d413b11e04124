"""Stand by for `kg.check` during each test. Every pytest run loads this, so it imports nothing until one is called."""

import contextlib
import functools
import re
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from kernelgate._catalog import CALL_RUNNERS
from kernelgate._plugin.collected import has_reads, reads_of

_NAMES_CHECK = re.compile(rb"\b(kg|kernelgate)\.check\b|\bfrom kernelgate import (\([^)]*|.*)\bcheck\b")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    # A test or its fixtures may build the kernel before the call.
    records_reads = has_reads(item.config) and _names_check(item.path)
    CALL_RUNNERS.append(functools.partial(_run, item))
    try:
        with reads_of(item.config).listening(is_foreign=False) if records_reads else contextlib.nullcontext():
            return (yield)
    finally:
        CALL_RUNNERS.pop()


def _run(item: pytest.Item, *arguments: Any) -> Any:
    __tracebackhide__ = True
    from kernelgate._plugin.calls.runner import CallRunner

    return CallRunner.of(item.config).run(item, *arguments)


@functools.cache
def _names_check(path: Path) -> bool:
    try:
        return bool(_NAMES_CHECK.search(path.read_bytes()))
    except OSError:
        return False
