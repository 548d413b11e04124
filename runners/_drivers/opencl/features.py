"""Tell a source that needs an optional feature of OpenCL, which a device lacks, from one that has a mistake.

Only the compiler knows which text is live, so nothing is asked until a build has failed. The source is then built again
with stand-ins for what the device lacks. The errors that remain are the source's own.
"""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pyopencl as cl

from kernelgate.runners._compilers.errors import CompileError
from kernelgate.runners._drivers.opencl import intel_cpu
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._extras import how_to_get
from kernelgate.runners._sources.sources import Source


class Feature(NamedTuple):
    name: str
    #: A device has it if it lists any of these.
    extensions: tuple[str, ...]
    #: A pattern for the types, functions and macros that come with it.
    words: str
    #: Text that lets a source which uses it be parsed.
    stand_in: str = ""


def _defined(*macros: str) -> str:
    return "".join(f"#ifndef {macro}\n#define {macro} 1\n#endif\n" for macro in macros)


_WIDTHS = ("", "2", "3", "4", "8", "16")
_COLLECTIVES = r"(?:all|any|broadcast|(?:reduce|scan_(?:in|ex)clusive)_(?:add|min|max))"
_FLOATS_FOR_HALVES = "".join(f"#define half{width} float{width}\n" for width in _WIDTHS)
FEATURES = (
    Feature(
        "half arithmetic",
        ("cl_khr_fp16",),
        r"(?:as_|convert_)?half(?:2|3|4|8|16)?(?:_rt[ezpn])?|cl_khr_fp16|(?:read|write)_imageh|HALF_[A-Z_0-9]+|M_\w+_H",
        _defined("cl_khr_fp16") + _FLOATS_FOR_HALVES,
    ),
    Feature(
        "sub-groups",
        ("cl_khr_subgroups", "cl_intel_subgroups", "__opencl_c_subgroups"),
        rf"sub_group_(?:barrier|{_COLLECTIVES})|get_(?:max_)?sub_group_(?:size|id|local_id)"
        r"|get_(?:enqueued_)?num_sub_groups|memory_scope_sub_group|cl_khr_subgroups|__opencl_c_subgroups",
        _defined("cl_khr_subgroups", "__opencl_c_subgroups"),
    ),
    Feature(
        "Intel's sub-groups",
        ("cl_intel_subgroups",),
        r"intel_sub_group_\w+|cl_intel_(?:subgroups\w*|required_subgroup_size)",
        _defined("cl_intel_subgroups", "cl_intel_required_subgroup_size"),
    ),
    Feature(
        "sub-group shuffles",
        ("cl_khr_subgroup_shuffle",),
        r"sub_group_shuffle(?:_xor|_up|_down)?|cl_khr_subgroup_shuffle\w*",
        _defined("cl_khr_subgroup_shuffle", "cl_khr_subgroup_shuffle_relative"),
    ),
    Feature(
        "non-uniform sub-group functions",
        ("cl_khr_subgroup_ballot",),
        r"sub_group_(?:(?:inverse_)?ballot\w*|elect|broadcast_first|rotate|(?:non_uniform|clustered)_\w+)"
        r"|get_sub_group_\w\w_mask|cl_khr_subgroup_(?:ballot|rotate|non_uniform_\w+|clustered_reduce)",
        _defined("cl_khr_subgroup_ballot"),
    ),
    Feature("work-group functions", ("__opencl_c_work_group_collective_functions",), f"work_group_{_COLLECTIVES}"),
    Feature(
        "integer dot products",
        ("cl_khr_integer_dot_product",),
        r"dot_(?:acc_sat|(?:acc_sat_)?4x8packed_\w+)|cl_khr_integer_dot_product",
        _defined("cl_khr_integer_dot_product"),
    ),
    Feature("double arithmetic", ("cl_khr_fp64",), r"(?:as_|convert_)?double(?:2|3|4|8|16)?|cl_khr_fp64"),
    Feature("Qualcomm's extensions", ("cl_qcom_reqd_sub_group_size",), r"qcom_(?!reqd_)\w+|\w+_QCOM"),
)

# Mistakes that a float in the place of a half, or a macro in the place of a function, cannot cause.
_PLAIN_MISTAKE = re.compile(
    r"expected |undeclared|unknown type name|implicit declaration|file not found|no member named"
    r"|unterminated|extraneous"
)
_UNKNOWN_FUNCTION = re.compile(r"(?:implicit declaration of|undeclared) (?:function|identifier) '(\w+)'")
_PLACE = re.compile(r"\S*:(\d+):\d+:?")
# A compiler stops after 20 errors, so the functions that need a stand-in may take several builds to show.
_MOST_BUILDS = 4


class MissingFeatureError(UnavailableError):
    """A source needs something that this device lacks, and another may have."""


class FeatureCompileError(CompileError):
    """A source needs something that this device lacks, and seems to have a mistake besides."""


def lacking(device: Any, source: Source) -> list[Feature]:
    """List the features that a source names and a device lacks. It may not need them."""
    has = set(device.extensions.split())
    with contextlib.suppress(cl.Error, AttributeError):
        has.update(feature.name for feature in device.opencl_c_features)
    return [each for each in FEATURES if has.isdisjoint(each.extensions) and _is_named_in(each, source.code)]


def explain(device: Any, source: Source, error: CompileError, compile: Callable[[str], object]) -> Exception:
    """Return what to raise for a failed build. `compile` builds the source behind some other text."""
    if not (absent := lacking(device, source)):
        return error
    log = _log_with_stand_ins(absent, compile)
    shown = [each for each in absent if _is_named_in(each, _messages(error.log))]
    if log and not shown and _error_keys(log) == _error_keys(error.log):
        return error
    before = _error_keys(error.log)
    mistakes = [
        line
        for line in _errors(log)
        if (_error_key(line) in before or _PLAIN_MISTAKE.search(line))
        and not any(_is_named_in(each, _error_key(line)) for each in absent)
    ]
    if mistakes:
        return FeatureCompileError(source.path.name, "\n".join(mistakes))
    return missing(device, shown or absent)


def missing(device: Any, features: Sequence[Feature]) -> MissingFeatureError:
    """Make the error that says what a source needs, and how to get it."""
    needs = " and ".join(feature.name for feature in features)
    is_offered = all(intel_cpu.OFFERS.intersection(feature.extensions) for feature in features)
    return MissingFeatureError(f"its source needs {needs}, which {lacks(device, is_offered=is_offered)}")


def lacks(device: Any, *, is_offered: bool) -> str:
    """Write the end of a message: which device lacks something, and the remedy."""
    if not is_offered or intel_cpu.is_intel_cpu(device):
        remedy = "run it on a device that has that"
    elif "Oclgrind" in device.name:
        remedy = "waive this check, or leave out --kg-deep"
    elif intel_cpu.library() is None:
        remedy = f"for a CPU device that has that, {how_to_get(intel_cpu.EXTRA)}"
    else:
        remedy = "Intel's runtime is installed, and takes it if no --device is given and `kernelgate doctor` opens it"
    return f"{device.name.strip()} ({device.platform.name}) lacks; {remedy}"


def _log_with_stand_ins(absent: Sequence[Feature], compile: Callable[[str], object]) -> str:
    """Build with stand-ins for the features, and return the last log, which is empty if it compiled."""
    prelude, log = "".join(feature.stand_in for feature in absent), ""
    for _ in range(_MOST_BUILDS):
        try:
            compile(prelude)
        except CompileError as error:
            log = error.log
        else:
            return ""
        unknown = {name for name in _UNKNOWN_FUNCTION.findall(log) if any(_is_named_in(each, name) for each in absent)}
        macros = [f"#define {name}(...) {'0u' if name.startswith('get_') else '(__VA_ARGS__)'}\n" for name in unknown]
        if not (new := sorted(macro for macro in macros if macro not in prelude)):
            break
        prelude += "".join(new)
    return log


def _is_named_in(feature: Feature, text: str) -> bool:
    # A linker gives a function's mangled name.
    return bool(re.search(rf"\b(?:{feature.words})\b|\b_Z\d+(?:{feature.words})", text))


def _errors(log: str) -> list[str]:
    return [line for line in log.splitlines() if re.search(r"\berror:|Cannot find symbol", line)]


def _error_key(line: str) -> str:
    """Drop an error's file name, which a driver may make up, and its column, which a macro may move."""
    return _PLACE.sub(r"\1", line)


def _error_keys(log: str) -> set[str]:
    return set(map(_error_key, _errors(log)))


def _messages(log: str) -> str:
    return "\n".join(_error_keys(log))
