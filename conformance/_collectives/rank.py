"""What a rank does: join the others, run the set-up, and then run calls back to back."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from kernelgate._collectives.messages import OUT_OF_MEMORY, Call, RankConfig, Reply
from kernelgate._declare.collective import Collective
from kernelgate._declare.options import Refused
from kernelgate._judge.request import Pins
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.launches import Conditions
from kernelgate._launch.torch_harness import TorchHarness
from kernelgate._provenance.contracts import pinned_digests
from kernelgate._provenance.observed import Observer
from kernelgate.receipts._format.digest import sha256_of
from kernelgate.references._formats import bits_of
from kernelgate.runners._drivers.torch import distributed
from kernelgate.runners._errors import KernelFaultError

# Long enough for another rank to end its call and be well into the next.
_PAUSE_SECONDS = 0.002
_LIBRARIES = {"torch", "triton", "numpy", "ml_dtypes", *sys.stdlib_module_names}


def serve(
    declared: Collective,
    config: RankConfig,
    connection: Connection,
    store_file: Path,
    folder: Path,
    observer: Observer | None,
) -> None:
    """Be one rank, until it is killed.

    `store_file` is the file that ranks on one host share. pytest started in `folder`.
    """
    if config.fault is not None:
        declared = declared.planted(next(fault for fault in declared.controls if fault.name == config.fault))
    rank = _Rank(declared, config, store_file)
    connection.send(Reply(sources=pinned_digests(declared), differences=list(_differences(config.files, folder))))
    connection.send(rank.attempt(rank.set_up))
    while True:
        calls = connection.recv()
        for number, call in enumerate(calls, 1):
            reply = rank.attempt(rank.run, call)
            if number == len(calls):
                found = observer.dependencies(declared) if observer and config.fault is None else None
                reply = replace(rank.with_environment(reply), dependencies=found)
            connection.send(reply)


def _differences(files: Pins, folder: Path) -> Iterator[str]:
    """Describe each file that differs from the first host's, in words that follow "rank 1 has"."""
    for name, digest in files:
        if not (folder / name).is_file():
            if digest is not None:
                yield f"no {name}"
        elif digest is None:
            yield f"a {name}, and the first host has none"
        elif sha256_of((folder / name).read_bytes()) != digest:
            yield f"another {name} than the receipt pins"


class _Rank:
    """A member of the process group, with its device and harness."""

    def __init__(self, declared: Collective, config: RankConfig, store_file: Path) -> None:
        variant = declared.variant_values[config.variant]
        self._world = variant["world"]
        self._stated: list[str] = []
        self._keeps_output = False
        self._from_setup: tuple[str, ...] = ()
        if config.prefix is None:
            distributed.keep_to_this_host(config.rank, shares_a_gpu=config.shares_a_gpu)
            store = distributed.file_store(str(store_file))
        else:
            store = distributed.job_store(config.prefix)
        local_rank = int(os.environ["LOCAL_RANK"]) if config.backend == "cuda" else 0
        device = distributed.open_device(config.backend, local_rank if config.device is None else config.device)
        distributed.join(device, store, config.rank, self._world)
        names = {**variant, "rank": config.rank, "refuse": config.refuse, "uses": self._uses}
        self._harness = TorchHarness(declared, names, device, Heartbeat())

    def attempt(self, step: Callable[..., Reply], *arguments: Call) -> Reply:
        """Run the set-up or a call, and turn a refusal or a failure into a reply."""
        self._stated = []
        try:
            reply = step(*arguments)
        except Refused as refusal:
            return Reply(refusal=str(refusal))
        except KernelFaultError as fault:
            return Reply(fault=(fault.reason, str(fault)))
        except MemoryError as error:
            return Reply(fault=(OUT_OF_MEMORY, f"out of memory: {error}"))
        return replace(reply, transports=tuple(sorted(set(self._stated))) or self._from_setup)

    def set_up(self) -> Reply:
        self._harness.set_up()
        self._harness.device.synchronize()
        # A set-up may try one transport and end on another.
        self._from_setup, self._stated = tuple(self._stated[-1:]), []
        return Reply()

    def run(self, call: Call) -> Reply:
        shape = {"n": call.n, "world": self._world, "peer": call.peer}
        x = self._harness.kernel.op.inputs["x"]
        rows = np.tile(call.bits, -(-call.n // call.bits.shape[1]))[:, : call.n]
        inputs = {"x": np.ascontiguousarray(rows).view(x.format.dtype).reshape(x.extents(shape))}
        # Every other call's result is held through the next.
        self._keeps_output = not self._keeps_output
        with _slowed(call.pauses) if call.pauses else contextlib.nullcontext():
            result = self._harness.run(inputs, shape, Conditions(call.poison, holds_returned=self._keeps_output))
        if not self._keeps_output and self._harness.take_overwritten():
            raise KernelFaultError("output-reused", "a later call overwrites the y that an earlier call returned")
        return Reply(bits_of(result.outputs["y"]), result.poison_words.get("y"))

    def with_environment(self, reply: Reply) -> Reply:
        harness = self._harness
        return replace(reply, facts=harness.facts(), images=harness.images(), libraries=harness.libraries())

    def _uses(self, transport: str) -> None:
        self._stated.append(str(transport))


@contextlib.contextmanager
def _slowed(most: int) -> Iterator[None]:
    """Pause once before each of the first `most` lines of the launcher and of what it calls, as a busy host might."""
    paused: set[object] = set()

    def before_line(frame: FrameType, event: str, argument: object) -> Any:
        line = (frame.f_code, frame.f_lineno)
        if event == "line" and line not in paused and len(paused) < most:
            paused.add(line)
            time.sleep(_PAUSE_SECONDS)
        return before_line

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        module = str(frame.f_globals.get("__name__"))
        is_ours = module.startswith("kernelgate.") and not module.startswith("kernelgate.controls")
        return None if is_ours or module.partition(".")[0] in _LIBRARIES else before_line

    outer = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(outer)
