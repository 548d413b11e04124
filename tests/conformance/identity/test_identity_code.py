"""Small real changes, and things that are no change, through real compilers into every format."""

import functools
import os
import re
import subprocess

import pytest

from kernelgate._identity.code.constant_banks import constant_operands
from kernelgate._identity.code.digests import Digester
from kernelgate._identity.code.module import ElfModule
from kernelgate._identity.comparison import compare_rows
from kernelgate.runners._compilers.offline import compile_for
from kernelgate.runners._images.reading import codes
from kernelgate.runners._sources.sources import Source

from support.binaries import archive
from support.identity_runs import identity, ptx
from support.tools import tool

# Each line is about one kernel, which `«old|new»` changes and nothing else does.
CUDA_AND_HIP = """
KERNEL literal(float* p) { *p *= «1.5f|1.5000001f»; }
KERNEL wide_literal(double* p) { *p = *p * «1.2345678901234|1.2345678901235» + 9.87654321; }
KERNEL order(float* p) { *p = «(p[1] + p[2]) + p[3]|p[1] + (p[2] + p[3])»; }
__constant__ float scale = «2|3»; KERNEL constant_value(float* p) { *p *= scale; }
__constant__ double two[2] = {1, «2|2.0000000001»}; KERNEL constant_low_word(double* p) { *p *= two[1]; }
__device__ int table[4] = {1, 2, 3, «4|5»}; KERNEL device_table(int* p) { *p = table[*p]; }
__device__ int zeros[«16|32»]; KERNEL device_size(int* p) { zeros[*p] = 1; }
__device__ int left = 1, right = 1; KERNEL other_variable(int* p) { *p = «left - right|right - left»; }
__device__ int pointee = «1|2»; __device__ int* pointer = &pointee; KERNEL through_pointer(int* p) { *p = *pointer; }
__device__ int pair[2] = {1, 2}; __device__ int* element = pair + «0|1»; KERNEL pointer_offset(int* p) { *p = *element; }
KERNEL text(char* p) { *p = "a string literal, «one|two»"[*p]; }
KERNEL local_table(float* p, int i) { static const float t[5] = {3, 1, 4, 1, «5|9»}; *p = t[i]; }
KERNEL shared_size(int* p) { __shared__ volatile int s[«64|65»]; s[p[0]] = 1; *p = s[p[1]]; }
extern "C" __global__ void __launch_bounds__(«128|256») bounds(int* p) { *p = 1; }
CALLEE int inner(int x) { return x * «3|5»; } CALLEE int outer(int x) { return inner(x) ^ x; } KERNEL callee(int* p) { *p = outer(*p); }
CALLEE int up(int x) { return x + 7; } CALLEE int down(int x) { return x - 7; } KERNEL other_callee(int* p) { *p = «up(down(*p) * p[1])|down(up(*p) * p[1])»; }
KERNEL parameter_added(int* p«|, int unused») { *p = 2; }
KERNEL parameter_size(int* p, «short|char» unused, int x) { *p = x; }
KERNEL bystander(int* p) { *p = 3; }
namespace { __device__ int hidden[4] = {7, 8, 9, 10}; CALLEE int helper(int x) { return x * hidden[x]; } } KERNEL bystander_with_data(int* p) { *p = helper(*p); }
"""
CUDA_ONLY = """
extern "C" __global__ void __launch_bounds__(128, «1|8») blocks(int* p) { *p = 1; }
extern "C" __global__ void __maxnreg__(«32|40») register_cap(int* p) { *p = 1; }
__constant__ int far = «1|2»; KERNEL generic_constant(int* p) { *p = *(*p ? &far : p + 1); }
KERNEL butterfly(float* p) { float v = p[threadIdx.x]; for («int s = 16; s; s /= 2|int s = 1; s < 32; s *= 2») v += __shfl_xor_sync(~0u, v, s); *p = v; }
«__device__|__managed__» int where; KERNEL managed(int* p) { *p = where; }
namespace { __global__ void bystander_anonymous(int* p) { *p = 4; } } void* keep = (void*)bystander_anonymous;
static __global__ void bystander_static(int* p) { *p = 5; } void* keep_too = (void*)bystander_static;
"""
OPENCL = """
kernel void literal(global float* p) { *p *= «1.5f|1.5000001f»; }
constant int table[64] = {1, 2, 3, «4|5», 9, 8, 7}; kernel void constant_table(global int* p) { *p = table[*p]; }
global int counter = «1|2»; kernel void device_value(global int* p) { *p = counter++; }
kernel void shared_size(global int* p) { local volatile int s[«1024|4096»]; s[p[0]] = 1; *p = s[p[1]]; }
__attribute__((reqd_work_group_size(«64|128», 1, 1))) kernel void bounds(global int* p) { *p = 1; }
__attribute__((noinline)) int inner(int x) { return x * «3|5»; } kernel void callee(global int* p) { *p = inner(*p); }
kernel void parameter_added(global int* p«|, int unused») { *p = 2; }
kernel void parameter_type(global int* p, «int|uint» x) { *p = x; }
kernel void bystander(global int* p) { *p = 3; }
"""
KEYWORDS = """
#define KERNEL extern "C" __global__ void
#define CALLEE __device__ __attribute__((noinline))
#ifdef __HIP__
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __constant__ __attribute__((constant))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(n) __attribute__((amdgpu_flat_work_group_size(1, n)))
#endif
"""
CHOICE = re.compile(r"«(.*?)\|(.*?)»")
HIP = "clang-19 -x hip -nogpuinc -nogpulib -O2 --cuda-device-only"
# The source's suffix and text, a command, and the options that add line tables.
BUILDS = {
    "fatbin": (
        ".cu",
        KEYWORDS + CUDA_AND_HIP + CUDA_ONLY,
        "nvcc -fatbin -gencode arch=compute_80,code=[sm_80,sm_90,sm_120,compute_80]",
        "-lineinfo --compress-mode=size",
    ),
    "unlinked": (
        ".cu",
        KEYWORDS + CUDA_AND_HIP + CUDA_ONLY,
        "nvcc -fatbin -rdc=true -gencode arch=compute_80,code=[sm_80,sm_120]",
        "-lineinfo",
    ),
    "bundle": (
        ".hip",
        KEYWORDS + CUDA_AND_HIP,
        f"{HIP} --offload-arch=gfx942 --offload-arch=gfx1201",
        "-gline-tables-only --offload-compress",
    ),
    "amd object": (
        ".cl",
        OPENCL,
        "clang-19 -cl-std=CL2.0 -target amdgcn-amd-amdhsa -mcpu=gfx1100 -nogpulib -O2 -c",
        "-gline-tables-only",
    ),
    "cubin": (".cu", "", "nvcc -cubin -arch=sm_90", ""),
    "zebin": (".cl", OPENCL, "ocloc compile -q -device pvc --format zebin -output_no_suffix", "-g"),
}
CHIPS = {
    "fatbin": ["compute_80", "sm_120", "sm_80", "sm_90"],
    "unlinked": ["sm_120", "sm_80"],
    "bundle": ["gfx1201", "gfx942"],
    "amd object": ["gfx1100"],
    "zebin": ["pvc"],
}


def compiled(kind, text, path, options=""):
    suffix, _, command, _ = BUILDS[kind]
    program, *words = command.split()
    source, output = path.with_suffix(suffix), path.with_suffix(".bin")
    source.parent.mkdir(parents=True, exist_ok=True)
    source.write_text(text)
    if program == "ocloc":
        words += ["-options", f"-cl-std=CL2.0 -cl-kernel-arg-info {options}", "-file", source, "-output", output.name]
    else:
        words += [*options.split(), source, "-o", output]
    done = subprocess.run([tool(program), *words], cwd=source.parent, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return output


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")

    @functools.cache
    def once(kind, side):
        _, text, _, line_tables = BUILDS[kind]
        text, path = CHOICE.sub(r"\2" if side == "changed" else r"\1", text), folder / kind.replace(" ", "") / side
        if side == "moved":
            text = "/* A comment. */\n\n" + text.replace("{ ", "{ // why\n\t")
            return compiled(kind, text, path / "deeper" / "another_name", line_tables)
        return compiled(kind, text, path / "kernels")

    return once


def differences(base, head):
    """By chip, what each row that is not equal changed in."""
    old, new = (Digester().digests(each, "the image") for each in (base, head))
    assert old.keys() == new.keys()
    return {
        chip: {row.name: row.parts for row in compare_rows(old[chip].rows, new[chip].rows) if row.status != "equal"}
        for chip in old
    }


def changed_kernels(kind):
    lines = [line for line in BUILDS[kind][1].splitlines() if "«" in line]
    return {re.findall(r"(?:KERNEL|void|\)) (\w+)\(", line)[-1] for line in lines}


@pytest.mark.parametrize("kind", CHIPS)
def test_each_small_change_shows_in_its_own_kernel_and_no_other(build, kind):
    found = differences(build(kind, "base"), build(kind, "changed"))
    assert sorted(found) == CHIPS[kind]
    for chip, rows in found.items():
        callees = {"_Z5inneri", "_Z5outeri", "inner", "(rest of the image)"}
        assert rows.keys() - callees == changed_kernels(kind), chip
        assert rows["literal"] == ["instructions"]
        assert rows["bounds"] == ["launch bounds"]
        assert rows["parameter_added"] == ["parameters"]
        assert (rows.get("constant_value") or rows["constant_table"]) == ["data"]
        assert "shared memory" in rows["shared_size"] or chip == "compute_80"


@pytest.mark.parametrize("kind", CHIPS)
def test_comments_paths_line_tables_and_packing_are_no_change(build, kind):
    base, moved = build(kind, "base"), build(kind, "moved")
    assert base.read_bytes() != moved.read_bytes()
    assert differences(base, moved) == {chip: {} for chip in CHIPS[kind]}


def test_the_moved_file_has_other_names_for_its_anonymous_namespace(build):
    old, new = (
        set(re.findall(rb"_GLOBAL__N_\w+", next(codes(build("fatbin", side))).read())) for side in ("base", "moved")
    )
    assert old
    assert new.isdisjoint(old)


POINTERS = "CALLEE int f(int x) { return x + 1; } CALLEE int g(int x) { return x * 3; }"
# Changes that reach further than one kernel, so each has a build of its own.
ALONE = {
    "a table of functions": (
        f"{POINTERS} __device__ int (*t[2])(int) = {{«f, g|g, f»}}; KERNEL k(int* p) {{ *p = t[*p](p[1]); }}",
        {"k"},
    ),
    "a format": ('KERNEL k(int* p) { printf("«%d|%u»", *p); } KERNEL other(int* p) { *p = 1; }', {"k"}),
    "an alignment": (
        "__device__ float first = 1; __device__ «__align__(16)|» float t[8] = {1, 2};"
        "KERNEL k(float* p, int i) { *p = t[i] + first; }",
        {"(rest of the image)"},
    ),
    "a wide alignment": (
        "__device__ __align__(«16|128») char t[128]; KERNEL k(char** p) { *p = t; }",
        {"(rest of the image)"},
    ),
    "the alignment of shared memory": (
        "KERNEL k(int* p) { __shared__ __align__(«16|1024») volatile int s[512]; s[p[0]] = 1; *p = s[p[1]]; }",
        {"k"},
    ),
    "data that only the host uses": ("__device__ int t = «1|2»; KERNEL k(int* p) { *p = 1; }", {"(variable t)"}),
    "a cluster": ('extern "C" __global__ void __cluster_dims__(«2|4», 1, 1) k(int* p) { *p = 1; }', {"k"}),
    "a new neighbour": (
        "«|KERNEL added(int* p) { *p = 9; }» __device__ int t; KERNEL k(int* p) { *p = t; }",
        {"added"},
    ),
    "the order of kernels": (
        "«KERNEL a(int* p) { *p = 1; }|» KERNEL b(int* p) { *p = 2; } «|KERNEL a(int* p) { *p = 1; }»",
        set(),
    ),
}


@pytest.mark.parametrize("name", ALONE)
def test_a_change_by_itself(name, tmp_path):
    pytest.importorskip("cuda.bindings")
    text, expected = ALONE[name]

    def image(side):
        (tmp_path / "kernels.cu").write_text(KEYWORDS + CHOICE.sub(side, text))
        return compile_for(Source(tmp_path / "kernels.cu", (), tmp_path), "sm_90", tmp_path / "cache").data

    assert differences(image(r"\1"), image(r"\2"))["sm_90"].keys() == expected


def test_a_variable_that_two_kernels_shared_and_now_each_have_a_copy_of(tmp_path):
    pytest.importorskip("cuda.bindings")
    one, two = "KERNEL put(int* p) { count = *p; }", "KERNEL get(int* p) { *p = count; }"

    def library(*units):
        members = {}
        for text in units:
            (tmp_path / "unit.cu").write_text(f"{KEYWORDS}__device__ int count; {text}")
            data = compile_for(Source(tmp_path / "unit.cu", (), tmp_path), "sm_90", tmp_path / "cache").data
            members[f"unit{len(members)}"] = data
        return archive(**members)

    assert differences(library(one + two), library(one, two))["sm_90"].keys() == {"(copies of count)"}
    assert differences(library(one, two), library(two, one)) == {"sm_90": {}}


def test_the_options_that_a_fatbin_keeps_for_the_drivers_compiler_count(tmp_path):
    (tmp_path / "k.ptx").write_text(ptx())

    def packed(options):
        words = ["--create=k.fatbin", f"--cmdline={options}", "--image3=kind=ptx,sm=80,file=k.ptx"]
        subprocess.run([tool("fatbinary"), *words], cwd=tmp_path, check=True)
        return (tmp_path / "k.fatbin").read_bytes()

    assert differences(packed("-O3"), packed("-O3 --fmad false")) == {"compute_80": {"fill": ["options"]}}
    assert differences(packed("-O3"), packed(" -v -O3 --generate-line-info")) == {"compute_80": {}}


def test_the_folder_that_an_assertion_names_is_no_change(tmp_path):
    text = KEYWORDS + "#include <assert.h>\nKERNEL k(int* p) { assert(*p); }"
    base, head = (compiled("cubin", text, tmp_path / folder / "kernels") for folder in ("base", "a_longer_folder"))
    assert b"a_longer_folder" in head.read_bytes()
    assert differences(base, head) == {"sm_90": {}}


def test_the_constant_operands_that_we_read_are_those_of_the_disassembler(build, tmp_path):
    seen = set()
    for code in filter(lambda each: each.is_machine_code, codes(build("fatbin", "base"))):
        (tmp_path / "one.cubin").write_bytes(code.read())
        listing = subprocess.check_output([tool("nvdisasm"), "-c", tmp_path / "one.cubin"], text=True)
        module = ElfModule(code.read(), "the image")
        texts = {each.name: module.read(each) for each in module.sections if each.name.startswith(".text.")}
        for part in re.split(r"\.section\s+", listing)[1:]:
            theirs = {
                (int(bank, 16), None if re.search(r"R\d", place) else int(re.sub(r"U?RZ\+?", "", place) or "0", 16))
                for bank, place in re.findall(r"\bc\[(0x[34])\]\[([^]`]*)\]", part)
            }
            name = part.partition(",")[0]
            ours = {
                (bank, offset)
                for bank, offset, _ in constant_operands(texts[name], int(code.chip[3:]))
                if bank in (3, 4)
            }
            assert ours - {(3, None)} == theirs - {(3, None)}, (code.chip, name)
            assert ours >= theirs
            seen |= {(code.chip, bank) for bank, _ in theirs}
    assert len(seen) == 6


SPIRV = """
OpCapability Addresses
OpCapability Kernel
OpMemoryModel Physical64 OpenCL
OpEntryPoint Kernel %1 "fill"
OpExecutionMode %1 LocalSize 64 1 1
OpName %7 "out"
%2 = OpTypeVoid
%3 = OpTypeInt 32 0
%4 = OpTypePointer CrossWorkgroup %3
%5 = OpTypeFunction %2 %4
%6 = OpConstant %3 7
%1 = OpFunction %2 None %5
%7 = OpFunctionParameter %4
%8 = OpLabel
OpStore %7 %6
OpReturn
OpFunctionEnd
"""


@pytest.mark.parametrize(("old", "new", "rows"), [("%3 7", "%3 8", 1), ("64 1 1", "32 1 1", 1), ('"out"', '"y"', 0)])
def test_spirv_is_compared_without_its_names(old, new, rows):
    command = [tool("spirv-as"), "--preserve-numeric-ids", "-o", "-", "-"]
    base, head = (subprocess.check_output(command, input=each.encode()) for each in (SPIRV, SPIRV.replace(old, new)))
    assert base != head
    assert len(differences(base, head)["spirv"]) == rows


@pytest.mark.parametrize(
    ("kind", "program", "old", "new"),
    [
        ("cubin", "cuobjdump", r"FMUL \S+ \S+ 1\.5 ", r"FMUL \S+ \S+ 2\.5 "),
        ("amd object", "llvm-objdump-19", r"v_mul_f32.*0x3fc00000", r"v_mul_f32.*0x40200000"),
    ],
)
def test_diff_shows_the_instruction_that_changed(kind, program, old, new, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{os.path.dirname(tool(program))}")
    head = KEYWORDS + "KERNEL k(float* p)" if kind == "cubin" else "kernel void k(global float* p)"
    run = identity(*(compiled(kind, f"{head} {{ *p *= {n}.5f; }}", tmp_path / f"k{n}") for n in (1, 2)), "--diff")
    assert run.status == 1
    assert re.search(rf"^ +-.*{old}.*\n +\+.*{new}", run.text, re.MULTILINE), run.text
