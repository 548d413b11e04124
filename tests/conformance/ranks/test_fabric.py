"""`kernelgate fabric` on listings, and `--collect`. Letters are subnets, in the order of a rank's ports."""

import functools
import itertools
import json
import os
import re
import socket
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgate._ranks.fabric import pairing
from kernelgate._ranks.fabric.cabling import check_cabling
from kernelgate._ranks.fabric.listing import parse_listing

from support.commands import command
from support.listings import HEADER, LINK_LOCAL, listing, mapped


def cabled(cabling):
    return [
        listing(*(f"10.0.{ord(net) - 96}.{10 * rank + place + 1}" for place, net in enumerate(nets)))
        for rank, nets in enumerate(cabling.split())
    ]


def judged(texts, *options):
    return check_cabling([parse_listing("pasted", text.encode()) for text in texts], *options)


def refusals(check):
    return {int(finding.summary.split()[1]): finding.reason for finding in check.findings}


@pytest.fixture
def fabric(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(texts, *options):
        for rank, text in enumerate(texts):
            (tmp_path / f"host{rank}").write_bytes(text if isinstance(text, bytes) else text.encode())
        return command("fabric", *(f"host{rank}" for rank in range(len(texts))), *options)

    return run


STRAIGHT, CROSSED = [[0, 0], [1, 1]], [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("cabling", "layout", "of_rank_0", "wrong_by_index"),
    [
        ("a a", "straight", [[[0, 0]]], False),
        ("ab ab", "straight", [STRAIGHT], False),
        ("ab ba", "crossed", [CROSSED], True),
        ("aa aa aa", "switched", [STRAIGHT, STRAIGHT], False),
        ("ab ab ab", "switched", [STRAIGHT, STRAIGHT], False),
        ("ab ab ab ab ab ab ab ba", "switched", [*[STRAIGHT] * 6, CROSSED], True),
        ("ac ba cb", "ring", [[[0, 1]], [[1, 0]]], True),
        ("adcf bead cfbe", "ring", [[[0, 2], [1, 3]], [[2, 0], [3, 1]]], True),
        ("abc ade bdf cef", "mesh", [[[0, 0]], [[1, 0]], [[2, 0]]], True),
    ],
)
def test_sound_layouts_pair_up(fabric, cabling, layout, of_rank_0, wrong_by_index):
    figures, said = judged(cabled(cabling)).figures, fabric(cabled(cabling))
    assert (figures["layout"], list(figures["pairs"][0].values())) == (layout, of_rank_0)
    assert (said.status, said.err, "by index would join the wrong cables" in said.out) == (0, "", wrong_by_index)
    assert ("at most 2 ports" in said.out) == (len(cabling.split()[0]) > 2)


@pytest.mark.parametrize(
    ("cabling", "wanted"),
    [
        ("ad ba cb dc", dict.fromkeys(range(4), "P4")),
        ("ab ab ac", {0: "P5", 1: "P5", 2: "P6"}),
        ("ab ac bd", {1: "P4", 2: "P4"}),
        ("ab ac ad", dict.fromkeys(range(3), "P6")),
        ("a b", {0: "P4", 1: "P4"}),
        ("a aa", {0: "P7", 1: "P6"}),
    ],
)
def test_each_rank_gives_its_reason_and_one_refusal_fails_all(fabric, cabling, wanted):
    said = fabric(cabled(cabling))
    assert (said.status, said.out.splitlines()[-1][:6]) == (1, "FAIL: ")
    votes = re.findall(r"^rank \d (?:accepts|refuses \((\w+)\): \w)", said.out, re.MULTILINE)
    assert votes == [wanted.get(rank, "") for rank in range(len(cabling.split()))]


def test_the_report_says_who_reaches_whom(fabric, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    said = fabric([listing("10.0.1.1", "", "10.0.2.1"), listing("10.0.2.2", "10.0.1.2")])
    assert said.out.splitlines() == [
        "2 ranks, paired by /24 over RoCE v2; layout: crossed",
        "rank 0 [host0]: mlx5_0 (10.0.1.1, GID index 3), mlx5_2 (10.0.2.1, GID index 3)",
        "  unused: mlx5_1 (no IPv4 address)",
        "rank 1 [host1]: mlx5_0 (10.0.2.2, GID index 3), mlx5_1 (10.0.1.2, GID index 3)",
        "rank 0 -> rank 1: mlx5_0 -> mlx5_1 (0,1), mlx5_2 -> mlx5_0 (1,0)",
        "rank 1 -> rank 0: mlx5_0 -> mlx5_2 (0,1), mlx5_1 -> mlx5_0 (1,0)",
        "pairing by index would join the wrong cables:",
        "  rank 0 mlx5_0 (10.0.1.1, GID index 3) with rank 1 mlx5_0 (10.0.2.2, GID index 3)",
        "  rank 0 mlx5_2 (10.0.2.1, GID index 3) with rank 1 mlx5_1 (10.0.1.2, GID index 3)",
        "controls: 6 of 6 red as planted",
        "PASS: all 2 ranks pair up, with 2 stripes to each peer",
    ]


def test_an_early_peer_is_not_offered_the_port_that_a_later_one_matches():
    report = judged(cabled("ab cd ae")).report
    assert "rank 0 -> rank 2: mlx5_0 -> mlx5_0 (0,0)" in report
    assert "rank 0 -> rank 1: no shared subnet; a fallback could only guess between mlx5_1 and mlx5_0, mlx5_1" in report


LARGE = pytest.mark.skipif(not os.environ.get("KERNELGATE_LARGE"), reason="large: set KERNELGATE_LARGE=1")


@pytest.mark.parametrize(("world", "by_all", "by_some"), [(3, 244, 1224), pytest.param(4, 100, 26784, marks=LARGE)])
def test_every_assignment_of_four_subnets_is_counted_as_derived(monkeypatch, world, by_all, by_some):
    monkeypatch.setattr(pairing, "matches", functools.cache(pairing.matches))
    hosts = list(itertools.product([frozenset([net]) for net in range(4)], repeat=2))
    accepting = Counter(
        sum(not pairing.refusal(pairing.plan_of(rank, table), "01") for rank in range(world))
        for table in itertools.product(hosts, repeat=world)
    )
    assert (accepting[world], accepting.total() - accepting[world] - accepting[0]) == (by_all, by_some)


PORTS = st.lists(st.frozensets(st.integers(0, 3), min_size=1, max_size=2), max_size=4)


@given(PORTS, PORTS)
def test_pairs_share_a_subnet_use_a_port_once_and_are_mutual(ours, theirs):
    pairs = pairing.matches(ours, theirs)
    assert all(ours[near] & theirs[far] for near, far in pairs)
    assert len({near for near, _ in pairs}) == len({far for _, far in pairs}) == len(pairs)
    assert set(pairs) == {(near, far) for far, near in pairing.matches(theirs, ours)}
    assert bool(pairs) == any(near & far for near in ours for far in theirs)


@pytest.mark.parametrize(
    ("ours", "theirs", "options", "status", "text"),
    [
        (["10.0.1.1"], ["10.0.1.254"], [], 0, "PASS"),
        (["10.0.1.1"], ["10.0.0.1"], [], 1, "pass --prefix"),
        (["10.0.1.1"], ["11.0.1.2"], [], 1, "[P4]"),
        (["10.0.1.1"], ["10.0.0.1"], ["--prefix=/23"], 0, "paired by /23"),
        (["10.0.1.1", "10.0.1.5"], ["10.0.1.6", "10.0.1.2"], [], 0, "separate cables may pair wrongly"),
        (["10.0.1.1", "10.0.1.5"], ["10.0.1.6", "10.0.1.2"], ["--prefix=30"], 0, "crossed"),
        (["10.0.1.1", "10.9.9.1"], ["10.0.1.2", "10.8.8.1"], [], 1, "--ports"),
        (["10.0.1.1", "10.9.9.1"], ["10.0.1.2", "10.8.8.1"], ["--ports=mlx5_0"], 0, "mlx5_1 (not in --ports)"),
        (["10.0.1.1", "10.9.9.1"], ["10.8.8.1", "10.0.1.2"], ["--ports=eth0,mlx5_0:1"], 1, "[P4]"),
        (["10.0.1.1", "169.254.3.1"], ["10.0.1.2", "169.254.3.2"], [], 0, "mlx5_1 (link-local only)"),
        (["169.254.3.1"], ["169.254.77.2"], ["--prefix=16"], 0, "PASS"),
        (["10.5.5.1 10.0.1.1"], ["10.0.1.2"], [], 0, "(10.5.5.1, GID index 3; 10.0.1.1, GID index 5)"),
        ([""], [""], [], 1, "none of its ports has a usable IPv4 address"),
        ([], ["10.0.1.2"], [], 1, "no ports"),
        (["10.0.1.1"], ["10.0.1.1"], [], 1, "[same-address]"),
    ],
)
def test_which_ports_meet(fabric, ours, theirs, options, status, text):
    said = fabric([listing(*ours), listing(*theirs)], *options)
    assert (said.status, text in said.out) == (status, True), said.out


def test_ranks_meet_over_one_version_of_roce(fabric):
    old, both = listing("10.0.1.1", versions=["v1"]), listing("10.0.1.2")
    said = fabric([old, both])
    assert (said.status, "[roce-v1]" in said.err, "10.0.1.2, GID index 2" in said.out) == (0, True, True)
    assert refusals(judged([old, listing("10.0.1.2", versions=["v2"])])) == {0: "P4", 1: "P4"}
    unstated = fabric([listing("10.0.1.1", versions=[""]), both])
    assert (unstated.status, "host0 states no RoCE version" in unstated.err) == (0, True)


def test_two_ports_of_one_device_are_two_ports():
    texts = [text.replace("mlx5_1\t1", "mlx5_0\t2") for text in cabled("ab ba")]
    assert "rank 0 -> rank 1: mlx5_0:1 -> mlx5_0:2 (0,1), mlx5_0:2 -> mlx5_0:1 (1,0)" in judged(texts).report


CLEAN = listing("10.0.1.1", "", "10.0.2.1")
PASTED = {
    "spaces": CLEAN.expandtabs(),
    "single spaces": re.sub(r"[ \t]+", " ", CLEAN),
    "no-break spaces": CLEAN.expandtabs().replace(" ", "\xa0"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Latin-1 prose": f"voilà\n{CLEAN}".encode("latin-1"),
    "prompt and fence": f"Here is node 1 of 2:\n```console\n[me@node1 ~]$ show_gids\n{CLEAN}[me@node1 ~]$\n```",
    "quoted": "".join(f"> {line}\n\n" for line in CLEAN.splitlines()),
    "pdsh": "".join(f"node1: {line}\n" for line in CLEAN.splitlines()),
    "table": "".join(f"| {' | '.join(line.split())} |\n" for line in CLEAN.splitlines()),
    "grep's colours": CLEAN.replace("v2", "\x1b[01;31m\x1b[Kv2\x1b[m\x1b[K"),
    "grep -n": "".join(f"{number}:{line}\n" for number, line in enumerate(CLEAN.splitlines())),
    "mpirun's tags": "".join(f"[1,0]<stdout>:{line}\n" for line in CLEAN.splitlines()),
    "a diff": "".join(f"+{line}\n" for line in CLEAN.splitlines()),
    "bold rows and escapes": re.sub(r"(.*10\.0.*v2.*)", r"**\1**", CLEAN).replace("_", "\\_"),
    "no header": CLEAN.removeprefix(HEADER),
    "short GIDs": CLEAN.replace("0000:0000:0000:0000:0000:", "::").replace(":0000:0000:0000:", "::"),
    "twice": CLEAN + CLEAN,
}


@pytest.mark.parametrize("text", PASTED.values(), ids=PASTED)
def test_a_pasted_listing_reads_like_a_clean_one(fabric, text):
    other = listing("10.0.2.2", "10.0.1.2")
    assert fabric([text, other]) == fabric([CLEAN, other])


ROW = f"mlx5_0 1 3 {mapped('10.0.1.1')} 10.0.1.1 v2 eth0\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is not a show_gids listing"),
        ("bash: show_gids: command not found\n", "it is not a show_gids listing"),
        (bytes(range(256)), "it is not a show_gids listing"),
        (b" " * ((4 << 20) + 1), "larger than 4 MiB"),
        (HEADER + ROW.replace("0a00", "0x00"), "line 3: '0000:"),
        (ROW.replace("10.0.1.1", "10.0.2.1"), "line 1: the IPv4 column says 10.0.2.1, and the GID says 10.0.1.1"),
        (ROW[: ROW.index(" 10.") - 1], "cut short"),
        (ROW.replace("1 3 ", "1 3\n"), "line 1: the row has no GID"),
        (ROW.removeprefix("mlx5_0 "), "a row must start with DEV"),
        (CLEAN.replace("  \tv1", ""), "mlx5_0 port 1, index 2 has no VER"),
        (listing("10.0.1.1", versions=["v1"]).replace("\tv1", "\nv1"), "line 4: VER stands apart from its row"),
        (re.sub(r"\tv[12].*", "", CLEAN), "mlx5_0 port 1, index 3 has no VER"),
        (CLEAN.replace("0000:" * 5, "...:"), "line 5: '...:ffff:0a00:0101' is not a GID"),
        (json.dumps({"stdout": CLEAN}), "no row can be read"),
        (f"node1: {ROW}node2: {ROW.replace('mlx5_0', 'mlx5_1')}", "line 2: it holds rows of node1 and of node2"),
        (CLEAN.replace("\n", " "), "the line breaks were lost"),
        ("".join(cabled("ab ba")), "give each rank its own file"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_damaged_listing_exits_2_with_its_name_and_the_cause(fabric, text, cause):
    said = fabric([CLEAN, text])
    assert (said.status, said.out, said.err.startswith("kernelgate: host1: ")) == (2, "", True)
    assert cause in said.err


def test_lost_rows_are_no_pass(fabric):
    first, second = cabled("ab ab")
    said = fabric([re.sub(r".*\tv1\t.*\n", "", first), second])
    assert (said.status, "host0 has 4 rows, and says n_gids_found=8" in said.err) == (1, True)
    said = fabric([text[: text.index("mlx5_1")] for text in cabled("ab ac")])
    assert (said.status, said.err.count("may be cut short [rows-lost]")) == (1, 2)


def test_a_named_port_must_be_in_use_on_some_rank(fabric):
    said = fabric([listing("10.0.1.1", ""), listing("10.0.1.2", "")], "--ports=mlx5_0,mlx5_1")
    assert (said.status, "'mlx5_1', which has no IPv4 address" in said.err) == (2, True)
    assert fabric([listing("10.0.1.1", ""), listing("", "10.0.1.2")], "--ports=mlx5_0,mlx5_1").status == 0


def test_a_wider_prefix_is_not_advised_to_a_rank_without_addresses(fabric):
    said = fabric([listing("10.0.1.1"), listing("")])
    assert (said.status, "--prefix" in said.out) == (1, False)


@pytest.mark.parametrize(
    "words",
    ["", "host0", "host0 absent", "host0 .", "host0 host1 --prefix 33", "host0 host1 --prefix 0", "host0 host1 --ports mlx9", "host0 host1 --ports=", "host0 host1 --collect", "host0 host1 --sysfs .", "--collect --prefix 24", "--collect --sysfs absent", "host0 host1 --receipt host1", "--receipt host0 host1 host2"],
)  # fmt: skip
def test_bad_usage_exits_2_and_loses_nothing(fabric, tmp_path, words):
    fabric(texts := cabled("a a a"))
    assert command("fabric", *words.split()).status == 2
    assert [(tmp_path / f"host{rank}").read_text() for rank in range(3)] == texts


@pytest.mark.parametrize(("cabling", "status"), [("ab ba", 0), ("ab ac bd", 1)])
def test_a_receipt_verifies_as_the_run_ended_and_names_no_host(fabric, tmp_path, cabling, status):
    assert fabric(cabled(cabling), "--receipt=r.json").status == status
    assert (command("verify", "r.json").status, command("show", "r.json").status) == (status, 0)
    text = (tmp_path / "r.json").read_text()
    assert (len(json.loads(text)["subject"]), re.findall(r"host\d|10\.0\.\d", text)) == (len(cabling.split()), [])


def test_a_blind_rule_voids_the_run(fabric, monkeypatch):
    monkeypatch.setattr(pairing, "refusal", lambda *_: None)
    said = fabric(cabled("ab ab"))
    assert (said.status, "FAIL: the run is void: control ring_of_four" in said.out) == (1, True)


def sysfs_port(root, device, gids, state="4: ACTIVE"):
    """A kernel lists every slot, and has no attributes for an empty one."""
    home = root / "devices" / device
    files = {"state": state} | {f"gids/{slot}": ":".join(["0000"] * 8) for slot in range(12)}
    for slot, (gid, kind) in gids.items():
        files |= {f"gids/{slot}": gid, f"gid_attrs/types/{slot}": kind, f"gid_attrs/ndevs/{slot}": f"eth{device[-1]}"}
    for name, text in files.items():
        (file := home / "ports" / "1" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")
    (root / "class" / "infiniband").mkdir(parents=True, exist_ok=True)
    (root / "class" / "infiniband" / device).symlink_to(home)


def test_collect_prints_what_show_gids_does(tmp_path):
    addresses = " ".join(f"10.0.{net}.1" for net in range(5))
    for device, held, state in (("mlx5_1", "", "1: DOWN"), ("mlx5_0", addresses, "4: ACTIVE")):
        gids = itertools.product([LINK_LOCAL, *map(mapped, held.split())], ["IB/RoCE v1", "RoCE v2"])
        sysfs_port(tmp_path, device, dict(enumerate(gids)), state)
    said = command("fabric", "--collect", "--sysfs", tmp_path)
    assert said == (0, listing(addresses, ""), "kernelgate: warning: mlx5_1 port 1 is DOWN\n")


def test_collect_fails_when_it_finds_nothing_or_nonsense(tmp_path):
    sysfs_port(tmp_path, "mlx5_0", {})
    assert command("fabric", "--collect", "--sysfs", tmp_path).status == 1
    sysfs_port(tmp_path, "mlx5_1", {2: ("nonsense", "RoCE v2")})
    said = command("fabric", "--collect", "--sysfs", tmp_path)
    assert (said.status, said.out, "gids/2: 'nonsense' is not a GID" in said.err) == (2, "", True)
