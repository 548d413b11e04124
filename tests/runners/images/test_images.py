"""The readers, against what each vendor's own tools say of the same images."""

import gc
import io
import os
import re
import struct

import pytest
from elftools.elf.elffile import ELFFile

from kernelgate.runners._images import symbols
from kernelgate.runners._images.demangling import demangled
from kernelgate.runners._images.elf import Elf
from kernelgate.runners._images.reading import codes, usages
from kernelgate.runners._images.records import ImageError
from kernelgate.runners._images.spans import Span

from images.rebuild import BUILD_COMMANDS, HERE, build, report, run
from support.binaries import REPORTS, archive, compressed_bundle, data, doubling, rows, with_section


def kernels(source):
    return {usage.name: usage for usage in usages(next(codes(source)))}


@pytest.mark.parametrize("name", BUILD_COMMANDS)
def test_a_committed_image_reads_as_its_vendors_tool_reported(name):
    assert rows(HERE / name) == rows(data(name)) == REPORTS[name] != []


@pytest.mark.parametrize("name", BUILD_COMMANDS)
def test_a_committed_image_names_no_folder_of_the_machine_that_built_it(name):
    for content in (data(name), *(code.read() for code in codes(HERE / name))):
        assert not re.findall(rb"/(?:home|opt|root|tmp|usr|var|work)/[!-~]*", content)


@pytest.mark.parametrize("name", ["lz4.fatbin", "unlinked.o", "zstd.bundle", "hip.so", "gfx90a.hsaco", "intel.ar"])
@pytest.mark.slow
def test_a_fresh_image_reads_as_its_vendors_tool_reports(name, tmp_path):
    path = build(name, tmp_path)
    assert rows(path) == report(path, tmp_path) != []


@pytest.fixture(scope="module")
def ptx(tmp_path_factory):
    path = tmp_path_factory.mktemp("ptx") / "kernels.ptx"
    path.write_bytes(next(code for code in codes(HERE / "plain.fatbin") if code.kind == "ptx").read())
    return path


@pytest.mark.parametrize("target", ["sm_75", "sm_86", "sm_90", "sm_100a", "sm_110", "sm_121"])
def test_a_bare_cubin_reads_as_ptxas_reports_with_spills_and_without_the_reserved_kib(target, ptx, tmp_path):
    log = run("ptxas", "-v", f"-arch={target}", "-maxrregcount=64", ptx, "-o", tmp_path / "k.cubin")
    expected = {}
    for name, text in re.findall(r"entry function '(\S+)'(.*?Used[^\n]*)", log, re.DOTALL):
        figures = (r"Used (\d+) registers", r"(\d+) bytes smem", r"(\d+) bytes stack frame", r"used (\d+) barriers")
        expected[name] = [int(found[1]) if (found := re.search(figure, text)) else 0 for figure in figures]
    found = kernels(tmp_path / "k.cubin")
    assert {name: [u.registers, u.shared_bytes, u.spill_bytes, u.barriers] for name, u in found.items()} == expected
    assert found["hungry"].spill_bytes > 0
    assert next(codes(tmp_path / "k.cubin")).chip == target


def test_nvrtcs_cubin_reads_as_its_log_reports():
    try:
        from cuda.bindings import nvrtc

        _, program = nvrtc.nvrtcCreateProgram(data("unlinked.cu"), b"k.cu", 0, [], [])
    except (ImportError, RuntimeError, OSError):
        pytest.skip("NVRTC is not installed")
    assert not nvrtc.nvrtcCompileProgram(program, 2, [b"-arch=sm_120", b"--ptxas-options=-v"])[0]
    log, cubin = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1], b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcGetCUBIN(program, cubin)
    logged = re.findall(r"function '(\w+)'.*?Used (\d+) registers(?:[^\n]* (\d+) bytes smem)?", log.decode(), re.DOTALL)
    assert len(logged) == 3
    assert {(u.name, u.registers, u.shared_bytes) for u in kernels(cubin).values()} == {
        (name, int(registers), int(shared or 0)) for name, registers, shared in logged
    }


def test_a_program_and_a_static_library_hold_what_their_objects_do(tmp_path):
    (tmp_path / "main.cpp").write_text("int main() {}")
    long_name = tmp_path / "an_object_with_a_very_long_name.o"
    long_name.write_bytes(data("unlinked.o"))
    run("g++", "-c", "main.cpp", cwd=tmp_path)
    run("ar", "rcs", "lib.a", "main.o", long_name.name, cwd=tmp_path)
    run("g++", "main.o", long_name, "-Wl,--unresolved-symbols=ignore-all", "-o", "program", cwd=tmp_path)
    assert rows(tmp_path / "lib.a") == rows(tmp_path / "program") == REPORTS["unlinked.o"]
    assert next(codes(tmp_path / "lib.a", "lib.a")).unit == f"lib.a({long_name.name}): fatbin 1"
    assert list(codes(tmp_path / "main.o")) == []
    complete = (tmp_path / "lib.a").read_bytes()
    with pytest.raises(ImageError, match="cut or corrupt"):
        list(codes(complete[: -len(data("unlinked.o")) - 60]))


@pytest.mark.parametrize("name", ["sm_90a.cubin", "unlinked.o", "gfx90a.hsaco", "pvc.zebin"])
def test_sections_and_symbols_read_as_pyelftools_reads_them(name):
    ours, theirs = Elf(Span.of(data(name), name)), ELFFile(io.BytesIO(data(name)))
    fields = ("sh_flags", "sh_offset", "sh_size", "sh_link", "sh_info")
    assert [(each.name, *each[2:]) for each in ours.sections] == [
        (each.name, *(each[field] for field in fields)) for each in theirs.iter_sections()
    ]
    assert [(each.name, each.value, each.size) for each in ours.symbols] == [
        (each.name, each["st_value"], each["st_size"]) for each in theirs.get_section_by_name(".symtab").iter_symbols()
    ]


@pytest.mark.parametrize(
    ("name", "held"),
    [
        ("sm_90a.cubin", "cuda sm_90a cubin"),
        ("plain.fatbin", "cuda sm_75 cubin, cuda sm_75 ptx"),
        ("zstd.fatbin", "cuda sm_100f cubin, cuda sm_120a cubin, cuda sm_80 cubin, cuda sm_89 cubin, cuda sm_90 ptx"),
        ("linked.so", "cuda sm_80 cubin, cuda sm_90 cubin"),
        ("gfx90a.hsaco", "hip gfx90a:xnack- hsaco"),
        ("gfx11-generic.hsaco", "hip gfx11-generic hsaco"),
        ("zstd.bundle", "hip gfx1030 hsaco, hip gfx942 hsaco"),
        ("hip.so", "hip gfx1100 hsaco, hip gfx1201 hsaco"),
        ("intel.ar", "xpu dg2 zebin, xpu pvc zebin"),
    ],
)
def test_each_image_is_found_with_its_target(name, held):
    assert ", ".join(sorted(f"{code.backend} {code.chip} {code.kind}" for code in codes(HERE / name))) == held


def test_the_committed_fatbins_are_packed_in_the_three_ways():
    flags = {name: struct.unpack_from("<Q", data(f"{name}.fatbin"), 56)[0] for name in ("plain", "lz4", "zstd")}
    assert {name: value & 0xF000 for name, value in flags.items()} == {"plain": 0, "lz4": 0x2000, "zstd": 0x8000}


def test_a_cubin_of_cuda_12_has_its_target_in_the_low_flags():
    old = bytearray(data("sm_90a.cubin"))
    old[7:9], old[48:52] = b"\x33\x07", struct.pack("<I", 0x5A0D5A)
    assert next(codes(bytes(old))).chip == "sm_90a"
    assert kernels(bytes(old))["bounded"].shared_bytes == 144


def test_a_cubin_tells_bounds_clusters_and_parameters():
    found = kernels(HERE / "sm_90a.cubin")
    assert {name: usage.max_threads for name, usage in found.items() if usage.max_threads} == {"bounded": 256}
    assert {name: usage.cluster for name, usage in found.items() if usage.cluster} == {"clustered": (2, 1, 1)}
    assert [parameter.size for parameter in found["bounded"].parameters] == [8, 16, 1]
    assert [parameter.size for parameter in kernels(HERE / "unlinked.o")["alone"].parameters] == [20000, 8]


def test_a_cubin_tells_a_required_group_size(tmp_path):
    (tmp_path / "k.ptx").write_text(".version 8.0\n.target sm_80\n.address_size 64\n.entry k() .reqntid 32, 4 { ret; }")
    run("ptxas", "-arch=sm_80", "k.ptx", "-o", "k.cubin", cwd=tmp_path)
    assert kernels(tmp_path / "k.cubin")["k"].required_threads == (32, 4, 1)


def test_only_kernels_that_linking_can_change_are_unlinked():
    before, after = kernels(HERE / "unlinked.o"), kernels(HERE / "linked.so")
    assert {name: usage.unlinked for name, usage in before.items()} == {"calls": True, "shares": True, "alone": False}
    assert not any(usage.unlinked for usage in after.values())
    assert [(found["shares"].shared_bytes, found["alone"].shared_bytes) for found in (before, after)] == [
        (0, 2000),
        (400, 2000),
    ]


@pytest.mark.parametrize(
    ("name", "sub_group", "local_bytes"),
    [("gfx90a.hsaco", 64, 4), ("gfx11-generic.hsaco", 64, 4), ("pvc.zebin", 16, 8)],
)
def test_an_opencl_kernel_tells_its_group_and_parameters(name, sub_group, local_bytes):
    tiled = kernels(HERE / name)["tiled"]
    assert (tiled.required_threads, tiled.sub_group) == ((64, 2, 1), sub_group)
    assert (tiled.half_core, tiled.requires_sub_group) == ("generic" in name, "zebin" in name)
    assert [(each.kind, each.size) for each in tiled.parameters] == [
        ("pointer", 8),
        ("local", local_bytes),
        ("bytes", 1),
    ]


def test_a_zebin_without_a_required_sub_group_has_the_compilers():
    plain = kernels(HERE / "pvc.zebin")["plain"]
    assert (plain.sub_group, plain.requires_sub_group) == (32, False)


@pytest.mark.parametrize("keys", [("spill_size", "private_size"), ("spill_mem_size", "private_mem_size")])
def test_newer_ze_info_keys_give_the_spills(keys):
    added = f"execution_env:\n      {keys[0]}: 96\n      {keys[1]}: 32".encode()
    edited = with_section(data("pvc.zebin"), ".ze_info", lambda text: text.replace(b"execution_env:", added))
    assert {name: usage.spill_bytes for name, usage in kernels(edited).items()} == dict(
        plain=128, tiled=128, stacked=65536
    )


@pytest.mark.parametrize("name", ["on", "null", "123"])
def test_a_kernels_name_is_never_read_as_a_yaml_value(name):
    assert name in kernels(
        with_section(data("pvc.zebin"), ".ze_info", lambda text: text.replace(b"plain", name.encode()))
    )


@pytest.mark.parametrize(
    ("notes", "chip"),
    [({1: 1274, 6: 0x05008000}, "bmg-g31"), ({1: 1274, 6: 0x05004000}, "bmg-g21"), ({1: 7}, "intel-7")],
)
def test_a_zebins_chip_comes_from_its_notes(notes, chip):
    body = b"".join(struct.pack("<III8sI", 8, 4, kind, b"IntelGT", value) for kind, value in notes.items())
    assert next(codes(with_section(data("pvc.zebin"), ".note.intelgt.compat", lambda _: body))).chip == chip


@pytest.mark.parametrize("version", [1, 2, 3])
def test_compressed_bundles_of_each_version_follow_one_another(version):
    one = compressed_bundle(data("plain.bundle"), version)
    assert rows(one + bytes(100) + one) == sorted(REPORTS["plain.bundle"] * 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_ptx_is_known_as_such_and_has_no_usages(encoding, ptx):
    (code,) = codes(ptx.read_text().replace("\n", "\r\n").encode(encoding))
    assert (code.chip, code.kind, b".entry plain" in code.read()) == ("sm_75", "ptx", True)
    with pytest.raises(ImageError, match="not machine code"):
        usages(code)


def test_an_image_is_not_unpacked_until_it_is_read():
    corrupted = bytearray(data("zstd.fatbin"))
    corrupted[100:200] = bytes(100)
    first, second, *_ = codes(bytes(corrupted))
    assert usages(second)
    with pytest.raises(ImageError, match="zstd data is corrupt"):
        first.read()


def test_members_of_one_name_are_units_of_their_own():
    one = archive(k=data("lz4.fatbin"))
    assert [code.unit for code in codes(one + one[8:], "a")] == ["a(k): fatbin 1", "a(k #2): fatbin 1"]


def test_a_corrupt_object_is_refused_though_an_earlier_member_has_its_name():
    good, corrupt = archive(**{"k.o": data("unlinked.o")}), archive(**{"k.o": bytes(100)})
    with pytest.raises(ImageError, match=r"k\.o #2\): it is corrupt"):
        rows(good + corrupt[8:])


@pytest.mark.parametrize("second", ["sm_80.cubin", "lz4.fatbin"])
@pytest.mark.parametrize("first", ["sm_90a.cubin", "gfx90a.hsaco", "pvc.zebin", "unlinked.o"])
def test_an_image_behind_an_elf_file_is_not_passed_over(first, second):
    assert rows(data(first) + bytes(100)) == REPORTS[first]
    with pytest.raises(ImageError, match=f"goes on at byte {len(data(first)) + 100}"):
        rows(data(first) + bytes(100) + data(second))


def test_only_a_host_file_may_have_other_data_behind_it():
    assert rows(data("linked.so") + b"a signature") == REPORTS["linked.so"]
    with pytest.raises(ImageError, match="goes on at byte"):
        rows(data("sm_80.cubin") + b"\n" + data("sm_80.cubin"))


def test_a_file_is_closed_with_its_last_image():
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    held = list(codes(HERE / "hip.so"))
    assert len(os.listdir("/proc/self/fd")) == before + 1
    del held
    assert len(os.listdir("/proc/self/fd")) == before


@pytest.mark.parametrize(
    ("written", "matches"),
    [
        ("_ZN3ops5tiledIfLi12288EEEvPT_", True),
        ("ops::tiled<float,12288>", True),
        ("ops::tiled<float, 12288>(float*)", True),
        ("tiled", True),
        ("iled", False),
        ("ops", False),
        ("tiled<short, 12288>", False),
    ],
)
def test_a_kernel_is_matched_by_its_cpp_name(written, matches):
    assert symbols.answers_to("_ZN3ops5tiledIfLi12288EEEvPT_", written) == matches


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("plain", "plain"),
        ("_Zbroken", "_Zbroken"),
        ("_ZN12_GLOBAL__N_11kEPFviE", "(anonymous namespace)::k"),
        ("__nv_static_27__b9bae02e_6_rdc_cu_7a81d730__Z3ownPf", "own"),
    ],
)
def test_readable_names(symbol, name):
    assert symbols.readable(symbol) == name


@pytest.mark.parametrize("name", ["norm", "ops::norm", "ops::norm <ops::half, 4>"])
def test_an_unqualified_name_has_no_namespace_or_template_arguments(name):
    assert symbols.unqualified_name(name) == "norm"


def test_only_a_literal_loses_its_suffix():
    assert symbols.matching("add_8", ["add_8u", "add_8l", "_Z6add_8uPf"]) == []
    assert symbols.matching("add<8>", ["_Z3addILj8EEvv"]) == ["_Z3addILj8EEvv"]


def test_a_name_that_expands_past_the_limit_stays_a_symbol():
    assert demangled(doubling(14)) == doubling(14)
    assert demangled(doubling(60)) == doubling(60)
    assert demangled(doubling(4)).count("int") == 2 + 4 + 8 + 16 + 32
    assert demangled(doubling(4) + "\n_Z1gv") == doubling(4) + "\n_Z1gv"
