"""The worker: a second pytest that collects files as the first did, and then serves checks.

So it sees the same program, with all that conftest.py files did, and never forks a started driver.
"""

import faulthandler
import functools
import os
import resource
import sys
from collections.abc import Generator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import pytest

from kernelgate._declare.kernel import REGISTRY, Kernel
from kernelgate._gates.trial import Finding, Report
from kernelgate._session.checks import Checker
from kernelgate._session.controls import controls_in
from kernelgate._session.request import Answer, Declared, Request
from kernelgate._session.status import Status

# What the first pytest does with these options, a second must not do again.
_DISABLED = {
    "numprocesses": 0,
    "dist": "no",
    "distload": False,
    "tx": [],
    "looponfail": False,
    "xmlpath": None,
    "log_file": os.devnull,
    "debug": None,
    "lf": False,
    "failedfirst": False,
    "stepwise": False,
    "cacheclear": False,
    "collectonly": False,
    "report_log": None,
    "htmlpath": None,
    "basetemp": None,
    "kg_receipt": None,
    "kg_changed": None,
}


class _Server:
    def __init__(self, connection: Connection, checker: Checker) -> None:
        self._connection = connection
        self._checker = checker
        self._kernels: dict[str, dict[str, Declared]] = {}
        self._modules: list[pytest.Module] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        # Our output goes to a file already, where it survives a crash.
        early_config.known_args_namespace.capture = "no"
        early_config.known_args_namespace.no_cov = True
        yield

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, int, int]:
        vars(config.option).update(_DISABLED, capture="no", verbose=-2, no_header=True, no_cov=True)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[object]) -> Generator[None, None, None]:
        """We collect modules and not tests, so take them before anything selects among them."""
        self._modules = [item for item in items if isinstance(item, pytest.Module)]
        items.clear()
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        faulthandler.disable()
        session.config.pluginmanager.unregister(name="terminalreporter")
        try:
            while True:
                method, *arguments = self._connection.recv()
                serve = functools.partial(self._check, session) if method == "check" else getattr(self._checker, method)
                self._connection.send(serve(*arguments))
        except EOFError:
            # Finishing the session would write reports and caches over the first pytest's.
            os._exit(0)

    def _check(
        self, session: pytest.Session, file: str, name: str, request: Request, relatives: list[tuple[str, str, Any]]
    ) -> Answer:
        declared = self._declared_in(session, file).get(name)
        if declared is None:
            summary = f"{Path(file).name} does not declare {name} when it is imported again"
            return Answer(Report("fail", "", [Finding("crash", summary)]))
        found = [(self._declared_in(session, path).get(other), chips) for path, other, chips in relatives]
        kernels = [(other, chips) for other, chips in found if isinstance(other, Kernel)]
        answer = self._checker.check(declared, request, kernels)
        answer.cause = None  # It may hold anything, and only a debugger in this process could use it.
        return answer

    def _declared_in(self, session: pytest.Session, file: str) -> dict[str, Declared]:
        if file not in self._kernels:
            path = Path(file)
            self._kernels[file] = {twin.name: twin for twin in controls_in(path)} or self._collect(session, path)
        return self._kernels[file]

    def _collect(self, session: pytest.Session, path: Path) -> dict[str, Declared]:
        session.config.option.pyargs = False
        session.perform_collect([str(path)], genitems=False)
        return dict(getattr(self._modules[0].obj, REGISTRY, {})) if self._modules else {}


def main() -> None:
    connection_descriptor, status_descriptor = map(int, sys.argv[1:])
    connection = Connection(connection_descriptor)
    os.set_inheritable(connection_descriptor, False)
    # Crashes are routine here, and each would leave a core file as large as the buffers.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    greeting = connection.recv()
    os.chdir(greeting["folder"])
    checker = Checker(greeting["settings"], Status(status_descriptor))
    sys.exit(pytest.main(greeting["args"], plugins=[_Server(connection, checker)]))


if __name__ == "__main__":
    main()
