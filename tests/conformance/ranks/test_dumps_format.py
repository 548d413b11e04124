"""Reading, refusing and writing dumps."""

import hashlib
import io
import os
import re
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgate import dumps
from kernelgate._project.settings import InputError
from kernelgate._ranks.dumps import layout
from kernelgate._ranks.dumps.reader import Dump

from support import dump_oracle as o
from support.commands import command
from support.dump_runs import run
from support.paths import TESTS

FROZEN = TESTS / "frozen" / "dumps"
# A header of 45 bytes, a collective up to 101, a row up to 133, and a collective up to 175.
SMALL = o.Dump(
    [o.Call(o.pack([1, 2]), o.pack([3, 4])), o.Row(0, 0, 1, [0.5, 1.0]), o.Call(b"a", b"b", o.EXCHANGE, o.U8, phase=3)],
    label=b"cpu",
    provenance=b"c=",
)


def refusal(data):
    try:
        Dump.in_memory("x", data)
    except InputError as error:
        name, at = re.match(r"x: (\w+) at byte (\d+): \w", str(error)).groups()
        return name, int(at)
    return None, None


def patched(changes):
    data = bytearray(bytes(SMALL))
    for at, value in changes.items():
        data[at : at + len(value)] = value
    return bytes(data)


def test_the_writer_gives_upstreams_frozen_dump(tmp_path):
    with dumps.Writer(tmp_path / "a", label="frozen legacy v1", version=1) as dump:
        dump.all_reduce(np.float32([3]), np.float32([3]), seq=9, layer=7)
        dump.logits([0.5, 1.0])
    data = (tmp_path / "a").read_bytes()
    assert hashlib.sha256(data).hexdigest() == "b5c145763b1fff5ae35e584b4f8c9bc5af09c4fb107722c618f2edeb047f444b"
    call = o.Call(o.pack([3]), o.pack([3]), seq=9, layer=7)
    assert data == bytes(o.Dump([call, o.Row(0, 0, 1, [0.5, 1.0])], version=1, label=b"frozen legacy v1"))


def test_the_token_hash_gives_its_vectors():
    five = [(0, 0, 1), (0, 1, 0), (0, 2, 2), (1, 0, 1), (1, 1, 0)]
    hashes = [layout.token_hash(five[:count]) for count in (0, 1, 5)]
    assert hashes == [0xCBF29CE484222325, 0xE82573B10AC9A7D4, 0xBC21775B6BFAA245]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_frozen_dumps_still_pass(version):
    first, second, solo = (FROZEN / f"v{version}-{name}.tpdump" for name in ("rank0", "rank1", "solo"))
    assert first.read_bytes()[8] == version
    assert command("dumps", "reference", first, second, "--strict", "--calls=3").status == 0
    assert "max 2.500e-1" in command("dumps", "agree", first, solo, "--strict").out


def test_every_cut_inside_a_record_is_refused_where_the_file_ends():
    data = bytes(SMALL)
    wanted = [(None, None) if size in (45, 101, 133, 175) else ("Truncated", size) for size in range(len(data) + 1)]
    assert [refusal(data[:size]) for size in range(len(data) + 1)] == wanted


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({0: b"TFTPDMP2"}, ("BadMagic", 0)),
        ({8: b"\0"}, ("BadVersion", 8)),
        ({8: b"\4", 20: b"\2"}, ("BadVersion", 8)),
        ({20: b"\2"}, ("BadEnum", 20)),
        ({12: b"\xff" * 8, 21: b"abc"}, (None, None)),
        ({45: b"\3"}, ("BadEnum", 45)),
        ({62: b"\7", 69: b"\7"}, ("BadEnum", 62)),
        ({69: b"\7", 64: b"\4"}, ("BadLength", 69)),
        ({77: b"\xff" * 8}, ("BadLength", 77)),
        ({64: b"\4", 61: b"\3"}, ("BadEnum", 64)),
        ({61: b"\3", 63: b"\3"}, ("BadEnum", 61)),
        ({151: b"\3", 157: b"\xff"}, ("BadEnum", 151)),
        ({8: b"\2"}, ("BadEnum", 152)),
        ({8: b"\1", 64: b"\1"}, ("BadEnum", 64)),
        ({8: b"\2", 64: b"\2", 152: b"\1"}, (None, None)),
    ],
)
def test_refusals_come_in_upstreams_order_with_their_offset(changes, wanted):
    assert refusal(patched(changes)) == wanted


@settings(max_examples=300)
@given(
    st.dictionaries(st.integers(0, 174), st.sampled_from([b"\0", b"\1", b"\2", b"\3", b"\7", b"\xff"]), max_size=3),
    st.integers(0, 90),
)
def test_a_damaged_dump_is_refused_as_the_oracle_refuses_it(changes, cut):
    data = patched(changes)[: 175 - cut]
    assert refusal(data)[0] == o.refusal(data)


@pytest.mark.parametrize(
    "changes", [{35: b"\x7f"}, {42: b"\x7f"}, {72: b"\x7f"}, {84: b"\xff"}, {76: b"\x80", 84: b"\x80"}, {124: b"\xff"}]
)
def test_a_huge_length_allocates_nothing(tmp_path, changes):
    run(tmp_path, "repeat", [SMALL, SMALL])
    tracemalloc.start()
    said = run(tmp_path, "repeat", [SMALL, patched(changes)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (said.status, said.out) == (2, "")
    assert said.err.startswith(f"kernelgate: {tmp_path / '1.tpdump'}: Truncated at byte 175")
    assert peak < 1 << 20


@pytest.mark.parametrize("rule", ["reference", "repeat", "agree"])
def test_a_huge_record_is_streamed(tmp_path, rule):
    size = 16 << 20
    for rank in range(2):
        with dumps.Writer(tmp_path / str(rank), rank * (rule == "reference"), 2, label="x" * size) as dump:
            dump.all_reduce(*[np.zeros(size, np.uint8)] * 2)
            dump.logits(np.zeros(size // 4, np.float32))
    run(tmp_path, rule, [SMALL, SMALL])
    tracemalloc.start()
    said = command("dumps", rule, tmp_path / "0", tmp_path / "1", *(["--max-abs=0"] if rule == "agree" else []))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    for rank in range(2):
        (tmp_path / str(rank)).unlink()
    assert (said.status, peak < size / 2, len(said.out) < 2000) == (0, True, True)


def write_sparse_call(file, rank, size, seq=0):
    """Start a dump with an all-reduce of `size` zeros. They are a hole in the file, and take no disk."""
    header = bytes(o.Dump([o.Call(b"", b"", dtype=o.U8, seq=seq)], rank, 2))
    file.write(header[:-16] + o.le(size, 8) * 2)
    file.seek(2 * size, os.SEEK_CUR)


LARGE = pytest.mark.skipif(not os.environ.get("KERNELGATE_LARGE"), reason="large: set KERNELGATE_LARGE=1")


@pytest.mark.parametrize("size", [(48 << 20) + 17, pytest.param((2 << 30) + 17, marks=LARGE)])
def test_the_last_byte_of_a_long_record_is_judged_in_little_memory(tmp_path, size):
    for rank in range(2):
        with (tmp_path / str(rank)).open("wb") as file:
            write_sparse_call(file, rank, size)
            file.seek(-1, os.SEEK_CUR)
            file.write(bytes([rank]))
    tracemalloc.start()
    said = command("dumps", "reference", tmp_path / "0", tmp_path / "1")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (said.status, f"rank 1, element {size - 1}: value" in said.out, peak < 32 << 20) == (1, True, True)


def test_what_follows_a_record_of_more_than_4_gib_is_judged(tmp_path):
    header_bytes = len(bytes(o.Dump()))
    for rank in range(2):
        with (tmp_path / str(rank)).open("wb") as file:
            # The ranks disagree on this call, so its buffers are stepped over and not read.
            write_sparse_call(file, rank, (4 << 30) + 17, seq=rank)
            only_right_on_rank_0 = o.Call(o.pack([1]), o.pack([2 + rank]))
            file.write(bytes(o.Dump([only_right_on_rank_0, o.Row(0, 0, 1, [0.5, 1 + rank / 4])]))[header_bytes:])
    paths = tmp_path / "0", tmp_path / "1"
    assert "FAIL: 2 mismatches; first at call 0" in command("dumps", "reference", *paths).out
    assert "max 2.500e-1" in command("dumps", "agree", *paths).out


def test_a_refusal_goes_before_a_mismatch(tmp_path):
    ranks = o.world_of([o.pack([1])] * 2, o.pack([5]))
    assert run(tmp_path, "reference", [ranks[0], bytes(ranks[1]) + b"\1"]).status == 2


@pytest.mark.parametrize(
    "words",
    ["", "compare a a", "reference a", "repeat a", "repeat a a a", "agree a", "repeat a absent", "repeat a .", "agree a a --max-kl nan", "agree a a --min-top1 95", "reference a a --accum f32", "repeat a a --receipt a", "repeat a a --receipt b", "repeat a a --receipt a/r.json"],
)  # fmt: skip
def test_bad_usage_exits_2_and_loses_nothing(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / name).write_bytes(bytes(SMALL))
    assert command("dumps", *words.split()).status == 2
    assert {(tmp_path / name).read_bytes() for name in "ab"} == {bytes(SMALL)}


def test_help_exits_0():
    assert [command("dumps", *words).status for words in (["-h"], ["--help"], ["agree", "-h"])] == [0, 0, 0]


def test_a_pipe_is_read_and_progress_is_shown(tmp_path, eager_progress):
    reader, writer = os.pipe()
    os.write(writer, bytes(SMALL))
    os.close(writer)
    (tmp_path / "a").write_bytes(bytes(SMALL))
    said = command("dumps", "repeat", tmp_path / "a", f"/dev/fd/{reader}")
    os.close(reader)
    assert (said.status, " comparing: " in said.err) == (0, True)


def test_a_label_cannot_pose_as_a_verdict(tmp_path):
    said = run(tmp_path, "repeat", [o.Dump(label=b"\x1b[2J\xff\nPASS: yes")] * 2)
    assert (said.status, "\x1b" in said.out, "\nPASS" in said.out) == (1, False, False)


def test_the_writer_encodes_every_type_and_layout_as_the_oracle_does():
    file, wanted = io.BytesIO(), []
    dump = dumps.Writer(file, 1, 2, label="é", provenance="p", fed=[(1, 0, 4), (0, 0, 1)])
    dump.layer, dump.phase = 5, "ffn"
    for code, dtype in enumerate(["u1", ">i4", "i8", "f2", ml_dtypes.bfloat16, "f4", ">f8"]):
        matrix = np.array([[1, 2], [3, 4]]).astype(dtype)
        dump.all_reduce(matrix.T, matrix[:, 0], "min")
        wanted.append(o.Call(o.pack([1, 3, 2, 4], code), o.pack([1, 3], code), o.REDUCE, code, o.MIN, code, 5, 2))
    dump.all_gather(np.uint16(0x3F80), np.uint16([]), dtype="bf16", phase="mixer")
    dump.exchange(np.uint8([7]), np.uint8([8]), 0, layer=64, phase="bootstrap")
    dump.logits([[[0, 2], [3, 1]]], prompt=4)
    dump.logits([1, 0], prompt=4, chosen=9)
    wanted += [
        o.Call(b"\x80\x3f", b"", o.GATHER, o.BF16, 0, 7, 5, 1),
        o.Call(b"\7", b"\10", o.EXCHANGE, o.U8, 0, 8, 64, 3),
    ]
    wanted += [o.Row(4, 0, 1, [0, 2]), o.Row(4, 1, 0, [3, 1]), o.Row(4, 2, 9, [1, 0])]
    fed = o.token_hash([o.Row(0, 0, 1, []), o.Row(1, 0, 4, [])])
    assert file.getvalue() == bytes(o.Dump(wanted, 1, 2, 3, 1, fed, "é".encode(), b"p"))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda d, x: d.all_reduce(x, x, phase="bootstrap"), "UnsupportedPhaseVersion"),
        (lambda d, x: dumps.Writer(io.BytesIO(), version=4), "UnsupportedPhaseVersion"),
        (lambda d, x: d.all_reduce(x, x.astype("f8")), "one type"),
        (lambda d, x: d.all_reduce(x, x, dtype="bf16"), "uint16"),
        (lambda d, x: d.all_reduce(x > 0, x > 0), "not bool"),
        (lambda d, x: d.all_reduce(x, x, "avg"), "sum, max, min"),
        (lambda d, x: d.exchange(x, x, -1), "peer is -1"),
        (lambda d, x: d.logits([x, x], chosen=[1, -1]), "token is -1"),
        (lambda d, x: d.logits([[x], [x]]), "one prompt"),
    ],
)
def test_the_writer_refuses_before_it_writes(write, cause):
    file = io.BytesIO()
    with pytest.raises(ValueError, match=cause):
        write(dumps.Writer(file, version=2), np.float32([1, 2]))
    assert file.getvalue() == bytes(o.Dump(version=2))


def test_a_run_that_dies_leaves_no_dump_that_looks_whole(tmp_path):
    (path := tmp_path / "a").write_bytes(bytes(SMALL))
    with pytest.raises(KeyError), dumps.Writer(path) as dump:
        dump.logits([1.0])
        raise KeyError
    said = command("dumps", "repeat", path, path)
    assert (said.status, "a.partial" in said.err) == (2, True)
    assert (tmp_path / "a.partial").read_bytes() == bytes(o.Dump([o.Row(0, 0, 0, [1.0])]))


def test_the_writer_needs_only_numpy():
    code = "import sys, numpy; had = set(sys.modules); import kernelgate.dumps; print(*{m.split('.')[0] for m in set(sys.modules) - had} - sys.stdlib_module_names)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert set(loaded.split()) - {"numpy"} == {"kernelgate"}
    assert dumps.__all__ == ["Writer", "record"]
