"""The worker: a second pytest that serves checks."""

import os
import sys
from collections.abc import Callable
from functools import cached_property, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from kernelgate._declare.declared import Declared
from kernelgate._declare.kernel import Kernel
from kernelgate._judge.check import Finding, GateResult
from kernelgate._judge.request import CheckReply, Request, Settings, Sibling
from kernelgate._plugin.children.base import SecondPytest
from kernelgate._plugin.collected import reads_of
from kernelgate._provenance.observed import Observer
from kernelgate._provenance.reads import before_side_effects
from kernelgate._run.checker import Checker
from kernelgate._run.worker import DECLINED, attach, serve
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.runners._chips.table import Chip
from kernelgate.runners._drivers.torch import process

if TYPE_CHECKING:
    from kernelgate._mutation.planting import Planter

#: A `Sibling` as it is sent: its declaring file, its name and its chips.
_NamedSibling = tuple[str, str, tuple[Chip, ...]]


class _Server(SecondPytest):
    def __init__(self, connection: Connection, checker: Checker, started: float) -> None:
        super().__init__()
        self._connection = connection
        self._checker = checker
        #: The files whose import has changed the environment or PyTorch's switches. None stands for a check that has.
        self._changed_by: set[str | None] = set()
        self._started = started

    def serve(self, session: pytest.Session) -> None:
        self._observer = Observer(reads_of(session.config), self._started)
        own: dict[str, Callable[..., object]] = {"check": self._check, "compile_error": self._compile_error}
        serve(
            self._connection, lambda name: partial(own[name], session) if name in own else getattr(self._checker, name)
        )

    def _compile_error(
        self, session: pytest.Session, file: str, name: str, backend: str, chips: tuple[Chip, ...]
    ) -> Finding | None:
        declared = self.declared_in(session, file).get(name)
        if not isinstance(declared, Kernel):
            return _undeclared(file, name)
        return self._checker.compile_error(declared, backend, chips)

    def _check(
        self,
        session: pytest.Session,
        file: str,
        name: str,
        request: Request,
        siblings: list[_NamedSibling],
    ) -> CheckReply:
        has_foreign_changes = bool(self._changed_by - {file})
        declared = self.declared_in(session, file).get(name)
        if declared is None:
            return CheckReply(GateResult.failure(_undeclared(file, name)))
        if isinstance(declared, Kernel) and declared.framework and has_foreign_changes:
            why = "other code has changed PyTorch's switches in this process"
            return CheckReply(GateResult(Outcome.NOT_RUN, why), must_restart=True, needs_new_process=True)
        found = [(self.declared_in(session, path).get(other), chips) for path, other, chips in siblings]
        kernels = [Sibling(other, chips) for other, chips in found if isinstance(other, Kernel)]
        with process.noticing_changes(lambda: self._changed_by.add(None)):
            if request.mutation is not None and isinstance(declared, Kernel):
                reply = self._planter.check(declared, request)
            else:
                reply = self._checker.check(declared, request, kernels)
        if not request.is_control:
            reply.dependencies.add(self._observer.dependencies(declared))
        reply.cause = None  # It may hold anything, and only a debugger in this process could use it.
        return reply

    @cached_property
    def _planter(self) -> "Planter":
        from kernelgate._mutation.planting import Planter

        return Planter(self._checker)

    def _collect(self, session: pytest.Session, path: Path) -> dict[str, Declared]:
        with process.noticing_changes(lambda: self._changed_by.add(str(path))):
            return super()._collect(session, path)


def _undeclared(file: str, name: str) -> Finding:
    return Finding("crash", f"{Path(file).name} does not declare {name} when it is imported again")


def main() -> None:
    connection, heartbeat = attach()
    settings: Settings = connection.recv()
    os.chdir(settings.invocation.folder)
    if settings.is_extra:
        before_side_effects(lambda: os._exit(DECLINED))
    process.watch_from_import()
    checker = Checker(settings, heartbeat, is_worker=True)
    server = _Server(connection, checker, settings.invocation.started)
    sys.exit(pytest.main(list(settings.invocation.args), plugins=[server]))


if __name__ == "__main__":
    main()
