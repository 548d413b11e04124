"""Chips' rows, the rules that read them, and which image each chip loads."""

import dataclasses
import tomllib
from pathlib import Path

import pytest

from kernelgate._project.chips import known_chips, served_chips
from kernelgate._project.settings import InputError, Project
from kernelgate.runners._api.limits import RULES
from kernelgate.runners._chips import loadable, rules, table
from kernelgate.runners._chips.rules import card_problems, most_threads
from kernelgate.runners._images.records import Code, Usage

from support.chips import CHIPS, fitted
from support.paths import ROOT

OCCUPANCY_ONLY = {
    "shared_unit",
    "reserved_shared_bytes",
    "core_shared_bytes",
    "core_warps",
    "core_groups",
    "core_barriers",
}


def code(backend, target, unit="unit"):
    kinds = {"cuda": "cubin", "hip": "hsaco", "xpu": "zebin"}
    return Code(backend, target.removesuffix(".ptx"), "ptx" if ".ptx" in target else kinds[backend], unit, bytes)


def settings(text):
    return Project(Path(), "pyproject.toml", tomllib.loads(text))


def test_the_chips_that_we_promise_are_there():
    """Beside those that CI's compilers know, which test_chips_oracles.py asks for."""
    later = "sm_107 gfx950 gfx1250 bmg-g21 bmg-g31 mtl arl lnl ptl m1 m2 m3 m4 m5"
    assert set(later.split()) - set(CHIPS) == set()


def test_no_card_is_of_two_intel_chips():
    ids = [each for chip in CHIPS.values() for each in getattr(chip, "pci_ids", ())]
    assert len(ids) == len(set(ids))


def test_every_field_has_one_source_and_every_source_is_used():
    file, used = tomllib.loads(table.FILE.read_text()), set()
    for name, row in (*file["chip"].items(), *file["implied"].items()):
        sources = row.get("sources", {})
        cited = [field for fields in sources.values() for field in fields]
        assert sorted(cited) == sorted(row.keys() - {"like", "backend", "sources"}), name
        used |= sources.keys()
    assert used == file["sources"].keys()


def test_the_manual_names_every_chip_field_and_rule():
    page = (ROOT / "docs/reference/chips.md").read_text()
    fields = {field.name for chip in CHIPS.values() for field in dataclasses.fields(chip)} - {"name"}
    assert [word for word in (*CHIPS, *fields) if f"`{word}`" not in page] == []
    assert [field for field in fields if f"`{field}`" not in table.__doc__] == []
    assert [rule for rule in RULES if f"`{rule}`" not in rules.__doc__] == []


LARGE, PAIRS, COOPERATIVE = {"allows_large_cluster": True}, {"cluster": (2, 1, 1)}, {"is_cooperative": True}
# A chip, a rule, a launch that just fits, and the least change that breaks that rule alone.
EDGES = [
    ("gfx950", "shared-memory", dict(shared=163840), dict(shared=163841)),
    # Intel's runtime gives a group 48 hardware threads at 160 GRF.
    ("ptl", "residency", dict(threads=768, registers=160, sub_group=16), dict(threads=784)),
    ("sm_90", "grid", dict(groups=2**31 - 1), dict(groups=2**31)),
    ("sm_90", "grid", dict(groups=(1, 65535, 65535)), dict(groups=(1, 65536, 1))),
    ("sm_90", "grid", dict(groups=1), dict(groups=0)),
    ("sm_90", "threads", dict(threads=(32, 32, 1)), dict(threads=(25, 41, 1))),
    ("sm_90", "threads-by-axis", dict(threads=(1, 1, 64)), dict(threads=(1, 1, 65))),
    ("sm_90", "threads-by-axis", dict(threads=1), dict(threads=0)),
    ("sm_90", "launch-bound", dict(threads=256, max_threads=256), dict(threads=257)),
    ("sm_90", "group-size", dict(threads=(32, 4, 1), required_threads=(32, 4, 1)), dict(threads=(4, 32, 1))),
    ("sm_80", "registers", dict(threads=1024, registers=64), dict(registers=65)),
    # Nine warps need 57,600 registers, but they are charged as twelve.
    ("sm_80", "registers", dict(threads=256, registers=200), dict(threads=257)),
    ("sm_80", "thread-registers", dict(registers=255), dict(registers=256)),
    ("sm_75", "shared-memory", dict(shared=65536), dict(shared_bytes=1)),
    ("sm_80", "shared-memory", dict(shared=166912 - 132, shared_bytes=132), dict(shared_bytes=133)),
    ("sm_90", "shared-memory", dict(shared=232448, reserved_bytes=1024), dict(shared=232449)),
    ("sm_121", "shared-memory", dict(shared=101376), dict(shared=101377)),
    ("sm_90", "static-shared", dict(shared_bytes=49152), dict(shared_bytes=49153)),
    ("sm_89", "cluster-size", dict(groups=2, cluster=(1, 1, 1)), dict(cluster=(2, 1, 1))),
    ("sm_90", "cluster-size", dict(groups=(12, 6, 1), cluster=(4, 2, 1)), dict(cluster=(3, 3, 1))),
    ("sm_120", "cluster-grid", dict(groups=(4, 2, 1), cluster=(2, 2, 1)), dict(groups=(4, 3, 1))),
    ("sm_90", "cluster-size", dict(groups=16, cluster=(16, 1, 1), attributes=LARGE), dict(attributes={})),
    ("sm_90", "cluster-shape", dict(groups=4, cluster=(2, 1, 1), attributes=PAIRS), dict(cluster=(4, 1, 1))),
    ("sm_86", "cooperative", dict(groups=84, threads=1024, attributes=COOPERATIVE), dict(groups=85)),
    ("sm_90", "cooperative", dict(groups=264, shared=115712, attributes=COOPERATIVE), dict(shared=115713)),
    ("gfx942", "grid-threads", dict(groups=2**22 - 1, threads=1024), dict(groups=2**22)),
    ("gfx942", "sub-group", dict(sub_group=64), dict(sub_group=32)),
    ("gfx1100", "sub-group", dict(sub_group=64), dict(sub_group=1)),
    ("gfx90a", "registers", dict(threads=1024, registers=128, sub_group=64), dict(registers=129)),
    ("gfx1100", "thread-registers", dict(registers=256, sub_group=32), dict(registers=257)),
    ("gfx1030", "registers", dict(threads=1024, registers=128, sub_group=32), dict(registers=129)),
    ("gfx1151", "registers", dict(threads=1024, registers=192, sub_group=32), dict(registers=193)),
    ("gfx1201", "registers", dict(threads=1024, registers=96, sub_group=32, half_core=True), dict(registers=97)),
    ("gfx1100", "shared-memory", dict(shared_bytes=40960, shared=24576), dict(shared=24577)),
    ("dg2", "shared-memory", dict(shared_bytes=65536), dict(shared_bytes=65537)),
    ("bmg-g31", "shared-memory", dict(shared_bytes=131072), dict(shared=1)),
    ("bmg-g31", "sub-group", dict(sub_group=16), dict(sub_group=8)),
    ("pvc", "sub-group", dict(sub_group=1), dict(sub_group=8)),
    ("bmg-g31", "sub-group-multiple", dict(threads=208, sub_group=16, requires_sub_group=True), dict(threads=200)),
    ("bmg-g31", "sub-group-multiple", dict(threads=200, sub_group=16), dict(requires_sub_group=True)),
    ("bmg-g31", "grf-mode", dict(registers=256), dict(registers=192)),
    ("bmg-g31", "large-grf-sub-group", dict(registers=128, sub_group=32), dict(registers=256)),
    ("bmg-g31", "residency", dict(threads=512, registers=256, sub_group=16), dict(threads=513)),
    ("dg2", "residency", dict(threads=1024, registers=256, sub_group=32), dict(sub_group=16)),
    ("m1", "no-pipeline-limit", dict(threads=256), dict(threads=257)),
    ("m2", "launch-bound", dict(threads=512, max_threads=512), dict(threads=513)),
    ("m2", "no-pipeline-limit", dict(threads=1024, max_threads=1024), dict(max_threads=None)),
    ("m3", "threads", dict(threads=1024), dict(threads=(25, 41, 1))),
    ("m5", "shared-memory", dict(shared_bytes=16384, shared=16384), dict(shared=16385)),
]


@pytest.mark.parametrize(("chip", "rule", "inside", "change"), EDGES)
def test_a_rule_breaks_right_past_its_limit(chip, rule, inside, change):
    assert fitted(CHIPS[chip], **inside).broken == []
    outside = fitted(CHIPS[chip], **inside | change)
    assert ([demand.rule for demand in outside.broken], outside.nearest.rule, outside.occupancy) == ([rule], rule, 0)


def test_every_rule_has_an_edge():
    assert {rule for _, rule, *_ in EDGES} == RULES.keys()


def test_every_broken_rule_is_told():
    broken = fitted(CHIPS["sm_86"], groups=0, threads=1024, shared=200_000, registers=168, max_threads=256).broken
    assert [demand.rule for demand in broken] == ["grid", "registers", "launch-bound", "shared-memory"]


def test_the_nearest_limit_is_the_fullest_but_never_a_bound_met_on_purpose():
    nearest = fitted(CHIPS["sm_89"], threads=256, max_threads=256, registers=32, shared=100_000).nearest
    assert (nearest.rule, nearest.headroom) == ("shared-memory", 1376)


@pytest.mark.parametrize(
    ("chip", "usage", "threads"),
    [
        ("sm_90", dict(registers=166), (384, 1, 1)),
        ("sm_90", dict(registers=32, max_threads=100), (100, 1, 1)),
        ("sm_90", dict(registers=32, required_threads=(8, 4, 2)), (8, 4, 2)),
        ("gfx1030", dict(registers=183, sub_group=32), (640, 1, 1)),
        ("bmg-g31", dict(registers=256, sub_group=16, requires_sub_group=True), (512, 1, 1)),
    ],
)
def test_the_largest_group(chip, usage, threads):
    assert most_threads(Usage("k", **usage), CHIPS[chip]).threads == threads


def probes(chip):
    """Return launches that are exactly at the chip's limits, or exceed them by one."""
    row = dataclasses.asdict(chip)
    for axis in range(3):
        for key, sizes in (("threads", chip.threads_by_axis), ("groups", chip.groups_by_axis)):
            yield {key: tuple(sizes[axis] if each == axis else 1 for each in range(3)), "max_threads": chip.threads}
    yield dict(shared=chip.shared_bytes)
    yield dict(shared_bytes=row.get("static_shared_bytes", 0))
    yield dict(threads=row.get("pipeline_threads", 1))
    yield dict(groups=row.get("grid_threads", 3) // 3, threads=3)
    yield from (dict(groups=size, cluster=(size, 1, 1)) for size in (2, 8))
    for width in row.get("sub_groups", [32]):
        for registers in row.get("grf_modes") or (8, 64, 128, 192, row.get("thread_registers")):
            yield from (dict(threads=size, registers=registers, sub_group=width) for size in (width, 1024))
        light = dict(threads=width, sub_group=width, registers=row.get("grf_modes", [8])[0])
        quarter = row.get("core_shared_bytes", 0) // 4 - row.get("reserved_shared_bytes", 0)
        yield from (light | dict(shared=shared) for shared in (quarter, quarter + 1))
        yield from (light | dict(barriers=count) for count in (1, 8))


def judged(chip, original):
    """Return every pass or fail that a row decides, and the occupancies."""
    fits = [fitted(chip, **probe) for probe in probes(original)]
    verdicts = [bool(each.broken) for each in fits]
    if chip.backend != "metal":
        targets = (original.target, *getattr(original, "also_runs", ()), "another")
        verdicts += [bool(loadable.loadable_code([code(chip.backend, target)], chip)) for target in targets]
    if chip.backend == "cuda":
        filling = dict(threads=1024, shared=original.shared_bytes, attributes=COOPERATIVE)
        launches = [filling | dict(groups=original.cores), dict(attributes={"is_dependent": True})]
        launches += [dict(groups=size, cluster=(size, 1, 1), attributes=LARGE) for size in (2, 9, 16)]
        # The tests of launch attributes have what the last two do.
        verdicts += [*(bool(fitted(chip, **launch).broken) for launch in launches), chip.tensor_maps, chip.fewest_cores]
    if chip.backend == "xpu":
        card = {key: getattr(original, key) for key in ("cores", "eus_per_core", "threads_per_eu")}
        verdicts += [bool(card_problems(chip, pci_id=pci_id, **card)) for pci_id in original.pci_ids]
    return verdicts, [each.occupancy for each in fits]


def least_changes(value):
    if isinstance(value, str):
        return ["sm_50"]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value - 1 if value > 1 else value + 1]
    changed = [(*value[:at], least_changes(item)[0], *value[at + 1 :]) for at, item in enumerate(value)]
    return changed or [("another",)]


@pytest.mark.parametrize("name", CHIPS)
def test_the_least_change_to_any_field_changes_a_verdict_or_else_an_occupancy(name):
    chip = CHIPS[name]
    verdicts, occupancies = judged(chip, chip)
    fields = dataclasses.asdict(chip)
    # A Metal row has no target of its own to set.
    unused = {"target"} if chip.backend == "metal" else set()
    # The opt-in never takes away from the portable size.
    if chip.backend == "cuda" and 1 < chip.large_cluster_groups == chip.cluster_groups:
        unused.add("large_cluster_groups")
    if chip.backend == "xpu" and max(chip.grf_modes) == 128:
        unused.add("large_grf_sub_group")
    for key in fields.keys() - {"name", *unused}:
        for value in least_changes(fields[key]):
            new_verdicts, new_occupancies = judged(dataclasses.replace(chip, **{key: value}), chip)
            assert (new_occupancies != occupancies) if key in OCCUPANCY_ONLY else (new_verdicts != verdicts), (
                key,
                value,
            )


@pytest.mark.parametrize(
    ("chip", "targets", "loaded"),
    [
        ("sm_89", "sm_75 sm_80 sm_86 sm_90", "sm_86"),
        ("sm_80", "sm_75 sm_86", ""),
        ("sm_90", "sm_80 sm_80.ptx", ""),
        ("sm_90", "sm_90 sm_90a", "sm_90 sm_90a"),
        ("sm_121", "sm_120a", ""),
        ("sm_121", "sm_100f sm_120f", "sm_120f"),
        ("gfx1151", "gfx1100", ""),
        ("gfx1151", "gfx1100 gfx11-generic", "gfx11-generic"),
        ("gfx1100", "gfx1100 gfx11-generic", "gfx1100"),
        ("gfx90a", "gfx90a:xnack+ gfx90a:xnack- gfx942", "gfx90a:xnack+ gfx90a:xnack-"),
        ("bmg-g31", "pvc bmg-g21", "bmg-g21"),
        ("pvc", "dg2", ""),
    ],
)
def test_a_chip_loads_the_nearest_machine_code(chip, targets, loaded):
    codes = [code(CHIPS[chip].backend, target) for target in targets.split()]
    assert [each.chip for each in loadable.loadable_code(codes, CHIPS[chip])] == loaded.split()
    assert loadable.without_code_for(codes, CHIPS[chip]) == ([] if loaded else codes)


@pytest.mark.parametrize(
    ("target", "loads"), [("sm_75", True), ("sm_120f", True), ("sm_100f", False), ("sm_90a", False), ("sm_130", False)]
)
def test_ptx_loads_on_later_chips_unless_it_is_for_one_chip_or_family(target, loads):
    assert bool(loadable.loadable_ptx([code("cuda", f"{target}.ptx")], CHIPS["sm_121"])) == loads


def test_each_unit_needs_code_of_its_own():
    first, second = code("cuda", "sm_90", "first"), code("cuda", "sm_80", "second")
    assert loadable.without_code_for([first, second], CHIPS["sm_90"]) == [second]


def test_a_card_may_have_fewer_cores_and_need_not_tell_everything():
    card = dict(pci_id=0xE223, cores=28, eus_per_core=None, threads_per_eu=None)
    assert card_problems(CHIPS["bmg-g31"], **card) == []
    assert card_problems(CHIPS["sm_90"], **card) == ["sm_90 is not an Intel chip"]


def test_a_project_adds_chips_and_overrides_ours():
    project = settings("""
        chips = ["sm_87", "SM_90", "small", "sm_90"]
        chip.sm_87 = {like = "sm_80", core_warps = 48}
        chip.small = {like = "sm_87", shared_bytes = 1000}
        chip.sm_90 = {like = "sm_90", cluster_groups = 16}
    """)
    orin, hopper, small = served_chips(project)
    assert [chip.target for chip in (orin, hopper, small)] == ["sm_87", "sm_90", "sm_87"]
    assert (small.core_warps, small.shared_bytes, orin.shared_bytes) == (48, 1000, 166912)
    assert (hopper.cluster_groups, known_chips(settings(""))["sm_90"].cluster_groups) == (16, 8)
    # A Tegra loads no cubin of another chip.
    assert loadable.loadable_code([code("cuda", "sm_80")], orin) == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("chips = []", "must list one chip or more"),
        ('chips = "sm_90"', "must list one chip or more"),
        ('chips = ["sm_91"]', "'sm_91' is unknown; the chips are sm_75"),
        ('chips = ["sm90a"]', "write sm_90"),
        ('chips = ["gfx942:xnack-"]', "write gfx942"),
        ('chip = ["sm_90"]', "the target chips go in `chips`"),
        ("chip.x = 1", "chip.x: it must be a table"),
        ('chip."a b" = {like = "m1"}', "small letters"),
        ("chip.x = {threads = 1}", "it needs `like`, or a `backend`"),
        ('chip.x = {like = "x"}', "'x' is unknown"),
        ('chip.x = {backend = "metal", threads = 1}', "it lacks threads_by_axis"),
        ('chip.x = {like = "m1", backend = "hip"}', "that of m1 is metal"),
        ('chip.x = {like = "sm_90", sub_groups = [32]}', "no field 'sub_groups'"),
        ('chip.x = {like = "sm_90", target = "--help"}', "a cuda target reads like sm_75"),
        ('chip.x = {like = "y"}\nchip.y = {like = "x"}', "`like` goes in a circle"),
        ('chip.x = {like = "sm_90", threads = true}', "threads takes integers"),
        ('chip.x = {like = "sm_90", tensor_maps = 1}', "tensor_maps takes true or false"),
        ('chip.x = {like = "sm_90", shared_unit = 0}', "shared_unit takes numbers from 1"),
        ('chip.x = {like = "sm_90", threads_by_axis = [1, 1]}', "a list of three numbers"),
        ('chip.x = {like = "pvc", sub_groups = []}', "sub_groups must be a list"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=r"^pyproject\.toml: tool\.kernelgate\.chip") as error:
        served_chips(settings(text))
    assert cause in str(error.value)


def test_a_row_without_the_optional_fields_takes_them_from_the_chip_before_it():
    later = ("large_cluster_groups", "tensor_maps", "cores", "fewest_cores")
    row = {key: list(value) if isinstance(value, tuple) else value for key, value in vars(CHIPS["sm_100"]).items()}
    row = {key: value for key, value in row.items() if key not in ("name", "target", *later)}
    chip = table.read_row("sm_101", row | {"backend": "cuda"}, CHIPS)
    assert chip == dataclasses.replace(CHIPS["sm_100"], name="sm_101", target="sm_101")


@pytest.mark.parametrize("step", [1, -1])
def test_the_order_of_rows_changes_no_chip(step):
    rows = ['chip.sm_90 = {like = "sm_90", shared_bytes = 1000}', 'chip.x = {like = "sm_90"}', 'chip.y = {like = "x"}']
    (chip,) = served_chips(settings("\n".join(['chips = ["y"]', *rows[::step]])))
    assert chip.shared_bytes == 1000
