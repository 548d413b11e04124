"""What the devices of CUDA and HIP share. Both compile our own kernels from the same files, and have streams."""

import contextlib
from collections.abc import Sequence
from functools import cached_property

from kernelgate.runners._api.device import Block, Function, ImageDevice, SharedPoison
from kernelgate.runners._api.host_code import LibraryDevice
from kernelgate.runners._api.rows import Rows
from kernelgate.runners._drivers.streams import Stream
from kernelgate.runners._memory import shared_poison
from kernelgate.runners._memory.kernel_rows import KernelRows, RowKernels


class GpuFunction(Function):
    """A loaded kernel."""

    #: Where it is launched. 0 is the default stream.
    stream = 0


class GpuDevice(ImageDevice):
    why_no_poison = "this GPU kept losing it between launches: run again when no other process is using the GPU"
    #: How many groups one multiprocessor may hold at once, when each takes the most shared memory that it can.
    _largest_groups_in_a_core = 1

    def rows(self, block: Block, count: int) -> Rows:
        return KernelRows(self._row_kernels, block, count)

    @cached_property
    def poison_shared(self) -> SharedPoison | None:
        return shared_poison.proven(self, "shared.cu", self._poison_with)

    def _poison_with(self, device: ImageDevice, fill: Function) -> SharedPoison:
        assert isinstance(fill, GpuFunction)
        assert self.info.multiprocessors is not None
        self._fill = fill
        return shared_poison.on_gpu(self.info.multiprocessors * self._largest_groups_in_a_core, device, fill)

    @cached_property
    def _row_kernels(self) -> RowKernels:
        return RowKernels(self, "rows.cu")


class GpuLibraryDevice(GpuDevice, LibraryDevice):
    """Such a GPU for host code, which gets a stream of its own."""

    has_launches = True
    _stream_type: type[Stream]

    def only_on_stream(self, blocks: Sequence[Block]) -> contextlib.AbstractContextManager[None]:
        return self._stream_type(int(self.stream)).alone_with(blocks, self)

    def queue_next_poison(self, *, on_own_stream: bool, is_held: bool) -> None:
        if self.poison_shared is not None:
            self._fill.stream = int(self.stream) if on_own_stream else 0
            if is_held:
                self._stream_type(self._fill.stream).hold()
