"""What an xdist worker sends its controller once it has collected."""

import json

from msgspec import Struct

from kernelgate._run.plan import Plan
from kernelgate.receipts._format.records import from_json, to_json


class ControlGroup(Struct, frozen=True):
    """The ids of controls that share a baseline. One of the workers on `device` runs them all."""

    device: str
    ids: tuple[str, ...]


class Work(Struct, kw_only=True):
    """A worker's tests as the scheduler sees them: which go together, and which each device must run."""

    #: The ids of each kernel's own controls and its checks.
    kernels: list[list[str]] = []
    controls: list[ControlGroup] = []
    #: As in its plan.
    host: str = ""
    #: Whether it has no GPU of its own under `-n auto`, and so runs only the other tests.
    is_idle: bool = False


class WorkerMessage(Struct):
    """A worker's work and plan. An idle one has no plan."""

    work: Work
    plan: Plan | None = None

    def encode(self) -> str:
        # Unlike execnet and msgspec, `json` can write a file's name that is not UTF-8.
        return json.dumps(to_json(self))

    @classmethod
    def decode(cls, text: str) -> "WorkerMessage":
        """Read a message. Raise `ValueError` if it does not fit these records."""
        return from_json(json.loads(text), cls)
