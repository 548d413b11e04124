"""Copies of the graphs that host code makes executable, so that a replay can be read, and run with other kernels.

An executable graph tells nothing about itself. One that has been changed in place since, or that cannot be copied, as
with nodes that allocate memory, is unknown here. No function here raises for a refusal of the driver's.
"""

import weakref
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from cuda.bindings import driver

from kernelgate.runners._api.device import Geometry
from kernelgate.runners._drivers.cuda.modules import function_named

_TYPES = driver.CUgraphNodeType
_HOLDING_GRAPHS = (_TYPES.CU_GRAPH_NODE_TYPE_GRAPH, _TYPES.CU_GRAPH_NODE_TYPE_CONDITIONAL)


class KernelNode(NamedTuple):
    node: Any
    function: int
    geometry: Geometry


class Executable:
    """An executable graph of our own."""

    def __init__(self, handle: Any) -> None:
        self.handle = int(handle)
        weakref.finalize(self, driver.cuGraphExecDestroy, handle).atexit = False


class Graph:
    """Our copy of a graph."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        weakref.finalize(self, driver.cuGraphDestroy, handle).atexit = False

    @cached_property
    def kernels(self) -> list[KernelNode] | None:
        """Its launches in the order of their capture, or None if it may have others."""
        status, nodes, count = driver.cuGraphGetNodes(self._handle, 0)
        if not status and count:
            status, nodes, _ = driver.cuGraphGetNodes(self._handle, count)
        kinds = [] if status else [(node, driver.cuGraphNodeGetType(node)[1]) for node in nodes[:count]]
        if status or any(kind is None or kind in _HOLDING_GRAPHS for _, kind in kinds):
            return None
        found = [_kernel_of(node) for node, kind in kinds if kind == _TYPES.CU_GRAPH_NODE_TYPE_KERNEL]
        return [each for each in found if each] if all(found) else None

    def with_kernels(self, swaps: Mapping[int, int]) -> Executable | None:
        """Make it executable with each function in `swaps` replaced, or return None if the driver refuses."""
        if self.kernels is None or (changed := copy_of(int(self._handle))) is None:
            return None
        for each in (each for each in self.kernels if each.function in swaps):
            _, parameters = driver.cuGraphKernelNodeGetParams(each.node)
            parameters.func, parameters.kern = driver.CUfunction(swaps[each.function]), driver.CUkernel(0)
            status, node = driver.cuGraphNodeFindInClone(each.node, changed._handle)
            if status or driver.cuGraphKernelNodeSetParams(node, parameters)[0]:
                return None
        status, executable = driver.cuGraphInstantiate(changed._handle, 0)
        return None if status else Executable(executable)


def copy_of(graph: int) -> Graph | None:
    status, handle = driver.cuGraphClone(driver.CUgraph(graph))
    return None if status else Graph(handle)


def _kernel_of(node: Any) -> KernelNode | None:
    status, given = driver.cuGraphKernelNodeGetParams(node)
    if status or (function := function_named(int(given.func) or int(given.kern))) is None:
        return None
    groups = (given.gridDimX, given.gridDimY, given.gridDimZ)
    threads = (given.blockDimX, given.blockDimY, given.blockDimZ)
    return KernelNode(node, int(function), Geometry(groups, threads, given.sharedMemBytes))
