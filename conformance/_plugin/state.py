"""The state of a run, which the plugin's parts share through `config.stash`.

Every pytest run of an environment loads this, so it imports no record until there is a kernel.
"""

import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from kernelgate._catalog import DEFAULT_SEED
from kernelgate._plugin.collected import CollectionWatcher
from kernelgate._plugin.imported_variables import ImportedVariables

if TYPE_CHECKING:
    from kernelgate._provenance.changes import ChangedFiles
    from kernelgate._run.plan import Call, Plan
    from kernelgate._run.results import ItemResult

#: The attribute of a test's report that holds its `ItemResult`, as plain values.
RESULT_ATTRIBUTE = "kernelgate_result"
#: The attribute of an xdist worker's report that holds its test's calls of `kg.check`, likewise.
CALLS_ATTRIBUTE = "kernelgate_calls"
#: The name of the only process, in a run without xdist.
NO_WORKER = ""
_WORKER_INPUT = "kernelgate"


class WorkerConfig(NamedTuple):
    """What xdist's controller tells each of its workers."""

    #: An execnet channel, for the worker's plan and its progress.
    channel: Any
    #: With `--kg-seed=random`, each worker would else draw its own.
    seed: int
    changes: "ChangedFiles | None"
    #: Its index among the workers on its host, which decides its device.
    worker_index: int
    workers_on_host: int
    #: False if the user's scheduler decides where each check runs.
    keeps_kernels_together: bool
    #: Whether workers beyond the number of GPUs get no kernels.
    one_worker_per_gpu: bool

    def send_to(self, node: Any) -> None:
        # execnet sends only the built-in types.
        node.workerinput[_WORKER_INPUT] = self._asdict() | {"changes": self.changes and tuple(self.changes)}

    @classmethod
    def received(cls, config: pytest.Config) -> "WorkerConfig | None":
        """Return what the controller sent, if this process is an xdist worker."""
        fields = getattr(config, "workerinput", {}).get(_WORKER_INPUT)
        if fields is None:
            return None
        if fields["changes"] is None:
            return cls(**fields)
        from kernelgate._provenance.changes import ChangedFiles

        return cls(**fields | {"changes": ChangedFiles(*fields["changes"])})


class RunState:
    """What a run has planned and done so far. Under xdist, only the controller has plans and results."""

    def __init__(self, config: pytest.Config) -> None:
        self.started = time.time()
        self.is_xdist_worker = hasattr(config, "workerinput")
        self.worker = WorkerConfig.received(config)
        seed = self.worker.seed if self.worker else config.getoption("kg_seed")
        self.seed: int = DEFAULT_SEED if seed is None else seed
        #: What `--kg-changed` found.
        self.changes = self.worker.changes if self.worker else None
        self.collection = CollectionWatcher(config)
        self.variables = ImportedVariables()
        #: By xdist's name for the worker.
        self.plans: dict[str, Plan] = {}
        #: Each is called with every plan that is added.
        self.plan_listeners: list[Callable[[Plan], None]] = []
        #: Each with the name of its worker.
        self.results: list[tuple[str, ItemResult]] = []
        #: The tests' calls of `kg.check`, and what is called when one is added.
        self.calls: list[Call] = []
        self.call_listeners: list[Callable[[], None]] = []
        #: Why the run is not complete. Any of these fails it.
        self.interruptions: list[str] = []
        #: Remarks for the user, which open our section of pytest's summary.
        self.notes: list[str] = []
        #: That section, once the run has a receipt.
        self.summary: list[str] = []
        #: Closing this frees the disk space that is held for the receipt.
        self.reserved_space = contextlib.ExitStack()

    def add_plan(self, worker: str, plan: "Plan") -> None:
        self.plans[worker] = plan
        for listener in self.plan_listeners:
            listener(plan)

    def add_call(self, call: "Call") -> None:
        self.calls.append(call)
        for listener in self.call_listeners:
            listener()


STATE = pytest.StashKey[RunState]()
