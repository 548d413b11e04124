"""A pytest that collects a copy of a base revision, and writes down its contracts. `verify --policy-from` runs it."""

import importlib.util
import json
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import pytest

from kernelgate._catalog import REGISTRY
from kernelgate._declare import arguments
from kernelgate._declare.chips import chips_of
from kernelgate._declare.declared import Declared
from kernelgate._declare.kernel import Kernel
from kernelgate._plugin.children.stand_ins import takes
from kernelgate._plugin.collected import cause_of
from kernelgate._project.git import belongs
from kernelgate._provenance.contracts import describe, describe_valid
from kernelgate._verify.base_contracts import Answer, Request
from kernelgate.receipts._format.contracts import Contract
from kernelgate.receipts._format.records import from_json, to_json
from kernelgate.references._errors import DeclarationError


class _Collector:
    """Answers with each file's contracts, or with why it has none. Paths are absolute."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._files: dict[str, list[Contract] | str] = {}
        self._taken: dict[str, dict[str, bool]] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector, name: str, obj: Any) -> list[pytest.Item]:
        """Note the kernels, and make no tests, which would open devices."""
        if name == REGISTRY:
            root = collector.config.rootpath.resolve()
            self._files[str(collector.path)] = [_contract(each, collector.path, root) for each in obj.values()]
            for kernel in obj.values():
                self._ask(f"{collector.path}::{kernel.name}", kernel)
        return []

    def _ask(self, key: str, kernel: Kernel) -> None:
        answers: dict[str, set[bool | None]] = {}
        for variant, shapes in self._request.refusals.get(key, {}).items():
            for shape in shapes:
                answers.setdefault(shape, set()).add(takes(kernel, variant, shape))
        self._taken[key] = {shape: True in each for shape, each in answers.items() if True in each or None not in each}

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Any:
        report = yield
        if not report.passed:
            self._files[str(collector.path)] = cause_of(report)
        elif isinstance(collector, pytest.Module):
            self._files.setdefault(str(collector.path), [])
        return report

    def pytest_collection_finish(self) -> None:
        Path(self._request.answer).write_text(json.dumps(to_json(Answer(self._files, self._taken))))


def _contract(declared: Declared, file: Path, root: Path) -> Contract:
    key = f"{file}::{declared.name}"
    pinned = describe(key, declared) if isinstance(declared, Kernel) else describe_valid(key, declared)
    if isinstance(declared, Kernel):
        pinned.contract.chips = [chip.name for chip in chips_of(declared, root)]
    pinned.contract.files = [pin.name for pin in pinned.pins]
    return pinned.contract


class _FromCopy:
    """Sends every import that would reach the working tree, as through an editable install, to the copy."""

    def __init__(self, working: Path, copy: Path) -> None:
        self._working, self._copy = working, copy

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is None or not spec.has_location or name.partition(".")[0] == "kernelgate":
            return spec
        origin = Path(spec.origin or "").resolve()
        if not belongs(origin, self._working) or origin.is_relative_to(self._copy):
            return spec
        return importlib.util.spec_from_file_location(name, self._copy / origin.relative_to(self._working))


def _use_built_files(built: Sequence[Path]) -> None:
    """Let the working tree's built files stand in for the base's, which no commit has and which may have moved."""
    located = arguments.located

    def located_or_built(file: object, folders: Sequence[Path]) -> Path:
        try:
            return located(file, folders)
        except DeclarationError:
            wanted = Path(str(file))
            if not (alike := [path for path in built if path.suffix == wanted.suffix]):
                raise
            return min(alike, key=lambda path: path.name != wanted.name)

    arguments.located = located_or_built


if __name__ == "__main__":
    request = from_json(json.load(sys.stdin), Request)
    sys.meta_path.insert(0, _FromCopy(Path(request.working), Path(request.copy)))
    _use_built_files(list(map(Path, request.built)))
    options = ["--collect-only", "-q", "--assert=plain", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    sys.exit(pytest.main([*options, "--", *request.files], plugins=[_Collector(request)]))
