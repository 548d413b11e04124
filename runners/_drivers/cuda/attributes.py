"""Cluster, cooperative and dependent launches, and tensor maps: the driver's calls that plain launches never make."""

import ctypes
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cuda.bindings import driver

from kernelgate.runners._api.device import PORTABLE_CLUSTER_GROUPS, Geometry, Room, Triple
from kernelgate.runners._api.tensor_maps import NBYTES, TensorMap
from kernelgate.runners._drivers.cuda.memory import call, libcuda
from kernelgate.runners._errors import KernelFaultError

#: The first major compute capability with clusters, dependent launches and tensor maps.
HOPPER = 9
_CLUSTER_AXES = ("WIDTH", "HEIGHT", "DEPTH")

# On an H200 the driver counts clusters of 17 as resident, and then refuses to launch them.
_LARGEST_CLUSTER = 16


def launch_config(geometry: Geometry, stream: int) -> Any:
    """Describe a launch for cuLaunchKernelEx."""
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry.groups
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.threads
    config.sharedMemBytes = geometry.shared_bytes
    config.hStream = driver.CUstream(stream)
    attributes = list(_attributes(geometry))
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def allow_large_clusters(handle: Any) -> None:
    """Opt into clusters of a non-portable size. A device that has none refuses the launch itself."""
    driver.cuFuncSetAttribute(
        handle, driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1
    )


def compiled_cluster(handle: Any) -> Triple | None:
    """Return the cluster that a loaded function's source demands, if any."""
    names = (f"CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_{axis}" for axis in _CLUSTER_AXES)
    x, y, z = (_answer(driver.cuFuncGetAttribute, getattr(driver.CUfunction_attribute, name), handle) for name in names)
    return (x, y, z) if x else None


def room_for(handle: Any, geometry: Geometry, compiled: Triple | None) -> Room:
    """Ask the current device what it offers a launch. The function must have opted into what the launch needs."""
    device = call(driver.cuCtxGetDevice)
    major, units = (
        int(call(driver.cuDeviceGetAttribute, getattr(driver.CUdevice_attribute, name), device))
        for name in ("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR", "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT")
    )
    room = Room(cluster_groups=1, compiled_cluster=compiled)
    cluster = compiled or geometry.cluster
    if cluster is not None and major >= HOPPER:
        return _with_clusters(room, handle, replace(geometry, cluster=cluster), units)
    if not geometry.is_cooperative:
        return room
    occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
    groups = _answer(occupancy, handle, math.prod(geometry.threads), geometry.shared_bytes)
    return replace(room, resident_groups=groups * units, cores=units)


def encoded(tensor_map: TensorMap) -> bytes:
    """Return a CUtensorMap's bytes. cuda-python's own objects are not aligned as the driver asks."""
    space = ctypes.create_string_buffer(2 * NBYTES)
    address = ctypes.addressof(space) + -ctypes.addressof(space) % NBYTES
    rank = len(tensor_map.sizes)
    status = libcuda().cuTensorMapEncodeTiled(
        ctypes.c_void_p(address),
        tensor_map.data_type,
        rank,
        ctypes.c_void_p(tensor_map.address),
        (ctypes.c_uint64 * rank)(*tensor_map.sizes),
        (ctypes.c_uint64 * rank)(*tensor_map.strides),
        (ctypes.c_uint32 * rank)(*tensor_map.box),
        (ctypes.c_uint32 * rank)(*tensor_map.steps),
        tensor_map.interleave,
        tensor_map.swizzle,
        tensor_map.l2_promotion,
        tensor_map.fill,
    )
    if status:
        # An earlier launch's fault may surface here too.
        call(driver.cuCtxSynchronize)
        raise KernelFaultError("tensor-map", f"the driver refused a tensor map: {driver.CUresult(status).name}")
    return ctypes.string_at(address, NBYTES)


def _with_clusters(room: Room, handle: Any, geometry: Geometry, units: int) -> Room:
    assert geometry.cluster is not None
    size = math.prod(geometry.cluster)
    if size > PORTABLE_CLUSTER_GROUPS and not geometry.allows_large_cluster:
        return replace(room, cluster_groups=PORTABLE_CLUSTER_GROUPS)
    if size > _LARGEST_CLUSTER:
        return replace(room, cluster_groups=_LARGEST_CLUSTER)
    one_cluster = Geometry(geometry.cluster, geometry.threads, geometry.shared_bytes, geometry.cluster)
    if clusters := _answer(driver.cuOccupancyMaxActiveClusters, handle, launch_config(one_cluster, 0)):
        return replace(room, cluster_groups=size, resident_groups=clusters * size, cores=units)
    unclustered = launch_config(replace(one_cluster, cluster=None), 0)
    most = _answer(driver.cuOccupancyMaxPotentialClusterSize, handle, unclustered)
    return replace(room, cluster_groups=min(most, size - 1))


def _attributes(geometry: Geometry) -> Iterator[Any]:
    if geometry.cluster is not None:
        attribute = _attribute("CLUSTER_DIMENSION")
        sizes = attribute.value.clusterDim
        sizes.x, sizes.y, sizes.z = geometry.cluster
        yield attribute
    if geometry.is_cooperative:
        attribute = _attribute("COOPERATIVE")
        attribute.value.cooperative = 1
        yield attribute
    if geometry.is_dependent:
        attribute = _attribute("PROGRAMMATIC_STREAM_SERIALIZATION")
        attribute.value.programmaticStreamSerializationAllowed = 1
        yield attribute


def _attribute(name: str) -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
    return attribute


def _answer(query: Any, *arguments: object) -> int:
    """Return the number that the driver answers, or 0 if it refuses the question, as it does for what cannot run."""
    status, number = query(*arguments)
    return 0 if status else int(number)
