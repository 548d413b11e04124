"""Whether receipts are enough: `--require`, the policy, its waivers, and the policy of a base branch."""

import re

import pytest

from kernelgate._project import requirements
from kernelgate._project.policy import policy_in_tree
from kernelgate._verify.policy_changes import relaxations
from kernelgate.runners._registry import BACKENDS

from support.verifying import CHIPS, ON_OPENCL, Checkout, chip_not_run, ending, on_gpu, only, without

NEW_KERNEL = "import kernelgate as kg\n@kg.kernel(op)\ndef fresh(image): ...\n"


@pytest.fixture
def checkout(tmp_path, monkeypatch, capsys):
    return Checkout.of_frozen(tmp_path, monkeypatch, capsys)


def test_requirements_know_every_backend():
    assert tuple(BACKENDS) == requirements.BACKENDS


@pytest.mark.parametrize(
    ("words", "tally"),
    [
        ("opencl", "15 of 15 checks"),
        ("gate3 --no-policy", "3 of 3 checks"),
        ("opencl,1,sums --no-policy", "6 of 6 checks"),
        ("opencl,gate5:sm_80:sm_90", "17 of 17 checks"),
    ],
)
def test_what_was_run_is_enough(checkout, words, tally):
    checkout.verify("run.json", "--require", *words.split()).holds(f"enough? yes; {tally}, for 2 kernels")


@pytest.mark.parametrize(
    ("words", "lack"),
    [
        ("cuda", "no run of gate1, gate2, gate3, gate4 on cuda for row_sum"),
        ("opencl, gate5:sm_120", "no run of gate5 on sm_120 for row_sum"),
        ("opencl,gate3:sm_80", "no run of gate3 on sm_80 for row_sum"),
        ("opencl,metal", "metal is required, and no kernel is declared for it"),
    ],
)
def test_what_was_not_run_is_named(checkout, words, lack):
    assert checkout.verify("run.json", "--require", words).fails().problems() == [f"not enough: {lack}"]


@pytest.mark.parametrize(("words", "cause"), [("cdua", "cdua"), ("gate6", "gate6"), ("cuda,", "an empty word")])
def test_a_misspelt_requirement_is_refused(checkout, words, cause):
    checkout.verify("run.json", "--require", words).says(2, cause)


def without_race_check(run):
    (check,) = (row for row in run["checks"] if "row_sum::gate2" in row["id"])
    check["figures"].update(race_check="not run", race_gap="it comes with no PTX")


@pytest.mark.parametrize("command", ["verify", "show", "show --markdown"])
def test_a_pass_without_its_check_for_races_says_so_wherever_it_is_shown(checkout, command):
    checkout.policy()
    line = "RACES not fully checked in row_sum on opencl: it comes with no PTX"
    checkout.kernelgate(*command.split(), checkout.receipt("gap.json", without_race_check)).says(0, line)
    assert "RACES" not in checkout.kernelgate(*command.split(), "run.json").text


def test_the_page_says_so_in_its_headline(checkout):
    checkout.kernelgate("show", checkout.receipt("gap.json", without_race_check), "--html", "gap.html").says(0)
    assert "Races were not fully checked in 1 kernel." in (checkout.path / "gap.html").read_text()


def test_a_policy_can_require_the_check_for_races_and_waive_it(checkout):
    gap, strict = checkout.receipt("gap.json", without_race_check), f"{ON_OPENCL}\nrequire_race_check = true"
    checkout.policy()
    checkout.verify(gap).holds("1 without a complete check for races")
    checkout.policy(strict)
    before = policy_in_tree(checkout.path)
    checkout.verify("run.json").holds()
    checkout.verify(gap).fails("unproven: the policy requires a complete check for races: it comes with no PTX")
    checkout.policy(strict, ['kernel = "row_sum"\ngate = 2'])
    checkout.verify(gap).holds("1 waived")
    checkout.policy()
    assert relaxations(before, policy_in_tree(checkout.path)) == [
        "the policy no longer requires a complete check for races"
    ]
    checkout.policy('require_race_check = "yes"')
    checkout.verify(gap).says(2, "must be true or false")


def test_machines_add_up_and_a_chip_is_the_device_that_ran(checkout):
    gpu = checkout.receipt("gpu.json", on_gpu)
    checkout.verify("run.json", gpu, "--require=opencl,cuda").holds("20 of 20 checks")
    checkout.verify("run.json", gpu, "--require=opencl,sm_90").holds("20 of 20 checks")
    checkout.verify("run.json", gpu, "--require=opencl,sm_80").fails("gate1, gate2, gate3, gate4 on sm_80 for row_sum")


def test_a_kernel_that_no_required_backend_has_must_still_run_somewhere(checkout):
    gpu = checkout.receipt("gpu.json", on_gpu)
    checkout.verify(gpu, "--require=cuda").fails("all five gates on opencl or xpu for tuned threads_1, tuned threads_2")


@pytest.mark.parametrize(
    ("words", "lack"),
    [
        ("row_sum::", "all five gates on opencl for row_sum"),
        ("threads_2", "all five gates on opencl for tuned threads_2"),
        ("gate4", "gate4 on opencl for row_sum, tuned threads_1, tuned threads_2"),
    ],
)
def test_a_narrowed_run_is_not_enough_and_shards_add_up(checkout, words, lack):
    checkout.policy('backends = ["opencl"]')
    most, rest = checkout.receipt("most.json", without(words)), checkout.receipt("rest.json", only(words))
    assert checkout.verify(most, most).fails().problems() == [f"not enough: no run of {lack}"]
    checkout.verify(most, rest).holds("15 of 15 checks")


@pytest.mark.parametrize("has_policy", [False, True])
def test_with_no_backend_named_each_source_must_have_run(checkout, has_policy):
    if has_policy:
        checkout.policy("")
    lack = "no run of gate1, gate2, gate3, gate4 on cuda for row_sum"
    said = checkout.verify("run.json").fails("run: pytest sums.py --backend=cuda -m 'gate1 or gate2 or gate3 or gate4'")
    assert (said.text.splitlines()[0], "OK" in said.text) == (f"FAIL: {lack}", False)
    gpu = checkout.receipt("gpu.json", on_gpu)
    checkout.verify("run.json", gpu).holds("20 of 20 checks")
    checkout.verify(gpu).fails("all five gates on opencl for row_sum", "opencl or xpu for tuned threads_1")
    checkout.verify("run.json", "--require=opencl").says(int(has_policy))
    checkout.verify(gpu, "--no-policy").holds("not asked", "1 of the 2 kernels that were collected have no check")


@pytest.mark.parametrize("words", ["gate5", "gate5:sm_80", "opencl,gate5", "opencl:gate5", "gate1,gate2,gate4"])
def test_a_requirement_only_adds(checkout, words):
    lacking = checkout.receipt("a.json", without("gate3")), checkout.receipt("b.json", on_gpu, without("gate3"))
    checkout.verify(*lacking, "--require", words).fails("no run of gate3")
    for more in ("", ON_OPENCL):
        checkout.policy(f'{more}require = ["{words}"]')
        checkout.verify(*lacking).fails("no run of gate3")


def test_what_is_required_beside_a_policy_takes_nothing_from_it(checkout):
    def only_for_cuda(run):
        run["declarations"][0]["kernels"][0]["backends"] = ["cuda"]

    checkout.policy('backends = ["opencl"]')
    receipt = checkout.receipt("run.json", only_for_cuda)
    for more in ([], ["--require=gate5:sm_80"]):
        checkout.verify(receipt, *more).fails("no run of gate1, gate2, gate3, gate4 on cuda for row_sum")


def test_gates_on_different_backends_do_not_add_up_to_one(checkout):
    checkout.policy()
    parts = checkout.receipt("a.json", without("row_sum::gate3")), checkout.receipt("b.json", on_gpu, only("gate3"))
    checkout.verify(*parts).fails("no run of gate3 on opencl for row_sum")


def test_a_new_kernel_with_no_run_is_not_enough_where_the_policy_looks(checkout):
    checkout.write("more/contract_new.py", NEW_KERNEL)
    checkout.policy()
    checkout.verify("run.json").fails("more/contract_new.py declares fresh, and no receipt has a run of it")
    for text in ('exclude = ["more"]', 'paths = ["sums.py"]', 'exclude = ["*/contract_n*.py"]'):
        checkout.policy(ON_OPENCL + text)
        checkout.verify("run.json").holds()
    checkout.policy('paths = ["sums.py", "moer"]')
    checkout.verify("run.json").fails("no kernel is declared in moer")


def test_within_narrows_what_is_required_and_never_a_policy(checkout):
    checkout.write("more/contract_new.py", NEW_KERNEL)
    checkout.verify("run.json", "--require=opencl").fails("declares fresh", "--within")
    checkout.verify("run.json", "--require=opencl", "--within=./sums.py").holds("15 of 15", "on opencl; in sums.py")
    checkout.verify(checkout.receipt("part.json", without("gate4")), "--within=sums.py").fails("no run of gate4")
    checkout.verify("run.json", "--within=sum.cl").fails("no kernel is declared in sum.cl, which --within names")
    for path in ("absent", ".."):
        checkout.verify("run.json", "--within", path).says(2, "the project has no such file or folder")
    checkout.policy()
    checkout.verify("run.json", "--within=sums.py").says(2, "cannot narrow the policy")


def test_a_policy_is_not_passed_over_by_verifying_from_another_folder(checkout, monkeypatch):
    checkout.policy()
    checkout.write("deep/pyproject.toml", CHIPS)
    checkout.commit()
    monkeypatch.chdir("deep")
    checkout.verify("../run.json").says(2, "../pyproject.toml", "verify it in ..,")
    checkout.verify("../run.json", "--policy-from=main").says(2, "main:pyproject.toml")
    checkout.verify("../run.json", "--no-policy").holds()


def test_a_kernel_that_the_run_never_met_is_missed(checkout):
    """As one under `if torch.cuda.is_available():` is, on a machine without a GPU."""
    blind = checkout.receipt("blind.json", only("row_sum::"), lambda run: run["declarations"][0]["kernels"].pop())
    checkout.verify(blind, "--require=opencl").fails("sums.py declares tuned, which no run saw")


def test_a_damaged_stale_or_void_receipt_covers_nothing(checkout):
    checkout.policy()
    checkout.verify(checkout.receipt("void.json", ending("gate1", "missed", "controls"))).fails("0 of 15 checks")
    checkout.write("edited.json", (checkout.path / "run.json").read_text().replace('"seed": 7', '"seed": 8'))
    checkout.verify("edited.json").fails("intact? NO", "enough? NO")
    checkout.touch("sum.cu")
    checkout.verify("run.json").fails("NO, until the other problems are gone; 10 of 15 checks")


def test_a_pass_elsewhere_makes_good_a_check_that_was_not_run_but_not_one_that_failed(checkout):
    checkout.policy()
    for outcome, status in (("not run", 0), ("unproven", 1), ("fail", 1)):
        checkout.verify(checkout.receipt("other.json", ending("row_sum::gate4", outcome)), "run.json").says(status)


def test_a_check_with_no_control_of_its_gate_counts_for_nothing(checkout):
    checkout.policy()
    unshown = checkout.receipt("unshown.json", ending("gate4", "not run", "controls"))
    checkout.verify(unshown).fails("no control shows that gate4 can fail on opencl", "12 of 15 checks")


def test_gate_3_always_applies(checkout):
    checkout.policy()
    checkout.verify(checkout.receipt("a.json", ending("row_sum::gate4", "n/a"))).holds()
    checkout.verify(checkout.receipt("b.json", ending("row_sum::gate3", "n/a"))).fails("no run of gate3")


def test_chips_add_up_over_machines_and_are_waived_one_by_one(checkout):
    asked = 'require = ["opencl", "gate5:sm_80:sm_90"]'
    checkout.policy(asked)
    first, second = (checkout.receipt(f"{chip}.json", chip_not_run(chip)) for chip in ("sm_80", "sm_90"))
    checkout.verify(first).fails("gate5-cuda: not run: sm_80: no compiler")
    checkout.verify(first, second).holds("17 of 17 checks")
    checkout.policy(asked, ['kernel = "row_sum"\nchip = "sm_80"'])
    checkout.verify(first).holds("16 of 17 checks", "1 waived")
    checkout.verify(second).fails("sm_90: no compiler")


def test_a_file_outside_the_project_must_be_allowed(checkout):
    def outside(run):
        run["subject"].append(
            {"name": ".../cute.h", "digest": {"sha256": "0" * 64}, "annotations": {"kind": "external"}}
        )
        run["kernels"][0]["files"].append(".../cute.h")

    receipt = checkout.receipt("outside.json", outside)
    checkout.verify(receipt, "--no-policy").holds("fresh?  yes; 1 file outside the project not compared")
    checkout.policy()
    checkout.verify(receipt).fails("cute.h lay outside the project, so it cannot be compared for row_sum")
    checkout.policy(ON_OPENCL + 'external = ["cute*.h"]')
    checkout.verify(receipt).holds()


class TestWaivers:
    @pytest.mark.parametrize("outcome", ["unproven", "not run"])
    def test_one_excuses_what_would_block(self, checkout, outcome):
        receipt = checkout.receipt("run.json", ending("row_sum::gate4", outcome))
        checkout.policy()
        checkout.verify(receipt).fails(f"row_sum::gate4-opencl: {outcome}")
        checkout.policy(waivers=[f'kernel = "sums.py::row_*"\ngate = 4\noutcome = "{outcome}"\nuntil = 2999-01-01'])
        checkout.verify(receipt).holds(
            "14 of 15 checks", "1 waived", f"waived: sums.py::row_* gate4 {outcome}: for now"
        )

    @pytest.mark.parametrize(
        "part", ["gate = 3", 'backend = "xpu"', 'outcome = "not run"', 'variant = "threads_2"', 'chip = "sm_80"']
    )
    def test_one_excuses_nothing_else(self, checkout, part):
        checkout.policy('backends = ["opencl"]', [f'kernel = "tuned"\n{part}'])
        receipt = checkout.receipt("run.json", ending("gate4-opencl-threads_1", "unproven"))
        checkout.verify(receipt).fails("gate4-opencl-threads_1: unproven", "is stale: it excuses nothing")

    def test_none_excuses_a_failure_a_missed_control_or_everything(self, checkout):
        checkout.policy(waivers=['kernel = "*"'])
        checkout.verify(checkout.receipt("a.json", ending("row_sum::gate4", "fail"))).fails("gate4-opencl: fail")
        checkout.verify(checkout.receipt("b.json", ending("gate4", "missed", "controls"))).fails(": missed")
        checkout.verify(checkout.receipt("c.json", ending("::", "not run"))).fails("no kernel passed any gate")

    def test_one_that_is_not_needed_or_has_ended_fails(self, checkout):
        checkout.policy(waivers=['kernel = "row_sum"\ngate = 4'])
        stale = "not enough: the waiver for row_sum gate4 is stale: it excuses nothing, so remove it"
        assert checkout.verify("run.json").fails().problems() == [stale]
        checkout.policy(waivers=['kernel = "row_sum"\nuntil = 2020-02-29'])
        receipt = checkout.receipt("run.json", ending("row_sum::gate4", "unproven"))
        checkout.verify(receipt).fails("is stale: it ended on 2020-02-29", "gate4-opencl: unproven")

    def test_one_excuses_a_kernel_that_no_machine_can_import(self, checkout):
        checkout.write("contract_new.py", NEW_KERNEL)
        checkout.policy(waivers=['kernel = "fresh"'])
        checkout.verify("run.json").holds("waived: fresh")
        checkout.write("contract_new.py", NEW_KERNEL + NEW_KERNEL.replace("fresh", "another"))
        checkout.verify("run.json").fails("declares fresh, another")

    def test_one_for_a_name_does_not_excuse_a_loop_beside_it(self, checkout):
        checkout.write("contract_new.py", f"{NEW_KERNEL}\nfor name in names:\n    kg.kernel(op, name=name)(launch)")
        checkout.policy(waivers=['kernel = "fresh"'])
        checkout.verify("run.json").fails("contract_new.py declares fresh and more")
        checkout.policy(waivers=['kernel = "contract_new.py::*"'])
        checkout.verify("run.json").holds()


class TestBaseBranch:
    @pytest.mark.parametrize(
        ("relaxed", "note"),
        [
            (CHIPS, "the policy was removed"),
            (CHIPS + "policy = {gates = [1, 2, 3, 5], backends = ['opencl']}", "the policy no longer requires gate4"),
            (
                CHIPS + 'policy = {waivers = [{kernel = "*", gate = 4, reason = "slow"}]}',
                "new waiver for * gate4: slow",
            ),
        ],
        ids=["removed", "fewer gates", "waived"],
    )
    def test_a_change_cannot_relax_it(self, checkout, relaxed, note):
        checkout.policy()
        checkout.commit()
        checkout.write("pyproject.toml", relaxed)
        receipt = checkout.receipt("run.json", without("gate4"))
        checkout.verify(receipt, "--policy-from=main").fails("no run of gate4", f"policy relaxed: {note}")
        # It fails even where it is not used yet, since a later change would pass under it.
        checkout.verify(checkout.receipt("whole.json"), "--policy-from=main").fails(f"not kept: policy relaxed: {note}")

    def test_an_accepted_waiver_is_in_force(self, checkout):
        checkout.policy()
        checkout.commit()
        checkout.policy(waivers=['kernel = "*"\ngate = 4'])
        receipt = checkout.receipt("run.json", without("gate4"))
        name = re.search(r"--accept=(\S+)", checkout.verify(receipt, "--policy-from=main").fails().text)[1]
        checkout.verify(receipt, "--policy-from=main", f"--accept={name}").holds("accepted: policy relaxed", "3 waived")
        checkout.verify(receipt, f"--accept={name}").says(2, "--policy-from")
        checkout.policy(waivers=['kernel = "*"'])
        checkout.verify(receipt, "--policy-from=main", f"--accept={name}").fails("not kept")

    def test_naming_a_backend_relaxes_it_only_if_a_source_then_needs_no_run(self, checkout):
        checkout.policy("")
        checkout.commit()
        receipts = "run.json", checkout.receipt("gpu.json", on_gpu)
        checkout.policy('backends = ["cuda", "opencl"]')
        checkout.verify(*receipts, "--policy-from=main").holds()
        checkout.policy()
        checkout.verify(*receipts, "--policy-from=main").fails("the sources for cuda no longer need a run")

    def test_a_change_can_remove_a_stale_waiver(self, checkout):
        checkout.policy(waivers=['kernel = "tuned"', 'kernel = "row_sum"\nuntil = 2020-02-29'])
        checkout.commit()
        assert len(checkout.verify("run.json", "--policy-from=main").fails().problems()) == 2
        checkout.policy()
        checkout.verify("run.json", "--policy-from=main").holds()

    def test_a_change_cannot_give_a_required_chip_other_limits(self, checkout):
        checkout.policy('require = ["opencl", "gate5:sm_80"]')
        checkout.commit()
        checkout.write("pyproject.toml", CHIPS + '[tool.kernelgate.chip.sm_80]\nlike = "sm_90"')
        checkout.verify("run.json", "--policy-from=main").fails("the limits of sm_80 here are not those of main:")

    def test_a_base_without_a_policy_asks_for_every_gate(self, checkout):
        checkout.commit()
        checkout.policy("gates = [1]")
        checkout.verify(checkout.receipt("run.json", only("gate1")), "--policy-from=main").fails("main has no policy")

    def test_an_unknown_revision_is_refused(self, checkout):
        checkout.verify("run.json", "--policy-from=origin/main").says(2, "origin/main: git has no such revision")


@pytest.mark.parametrize(
    ("base", "head", "sentences"),
    [
        ('backends = ["cuda"]', 'backends = ["cuda", "opencl"]', []),
        ("", 'backends = ["cuda"]', []),
        ('backends = ["cuda"]', 'require = ["cuda", "gate5:sm_80"]', []),
        ('backends = ["opencl"]', 'require = ["opencl", "gate5:sm_80"]', []),
        (
            'gates = [5]\nrequire = ["opencl"]',
            'gates = [5]\nrequire = ["opencl", "gate5:sm_80"]',
            ["a kernel that is declared for sm_80 alone no longer needs gate1, gate2, gate3, gate4"],
        ),
        ("gates = [3]", 'require = ["gate3", "gate5:hip"]', []),
        ('backends = ["cuda"]', "", ["the policy no longer requires all five gates on cuda"]),
        ("", 'paths = ["a"]', ["the policy no longer covers the whole project"]),
        ('exclude = ["a"]', 'exclude = ["a/b", "c"]', ["the policy now excludes c"]),
        ("", 'external = ["*"]', ["the policy now lets kernels depend on *, outside the project"]),
        ('signers = "allowed_signers"', "", ["the policy no longer asks for signatures"]),
        (
            'waivers = [{kernel = "k", reason = "r", until = 2030-01-01}]',
            'waivers = [{kernel = "k", reason = "r"}]',
            ["the waiver for k now lasts for ever"],
        ),
    ],
)
def test_what_asks_for_less_is_listed(checkout, base, head, sentences):
    policies = []
    for text in (base, head):
        checkout.policy(text)
        policies.append(policy_in_tree(checkout.path))
    assert relaxations(*policies) == sentences


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version = 2\nnew = 1", "has version 2, and this release reads 1"),
        ('backend = ["cuda"]', "has no key 'backend'"),
        ('backends = "cuda"', "backends must be a list"),
        ("backends = []", "backends is empty"),
        ('backends = ["cdua"]', "there is no backend 'cdua'"),
        ("gates = [6]", "there is no gate 6"),
        ('chips = ["sm_1"]', "sm_1"),
        ('paths = ["../other"]', "is not a relative path inside the project"),
        ('signers = "absent"', "there is no such allowed-signers file"),
        ('waivers = [{kernel = "tuned"}]', "waivers[0] needs a reason"),
        ('waivers = [{kernel = "tuned", reason = " "}]', "waivers[0] needs a reason"),
        ('waivers = [{kernel = "tuned", reason = "r", outcome = "fail"}]', "A failure cannot be waived"),
        ('waivers = [{kernel = "tuned", reason = "r", until = "soon"}]', "until must be a date"),
        ("gates = [", "it is not TOML"),
    ],
)
def test_a_mistake_in_the_policy_exits_2(checkout, text, cause):
    checkout.policy(text)
    checkout.verify("run.json").says(2, "pyproject.toml", cause)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_policy_reads_alike_however_it_was_saved(checkout, encoding):
    checkout.policy('backends = ["cuda"]')
    path = checkout.path / "pyproject.toml"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    checkout.verify("run.json").fails("asked by pyproject.toml: all five gates on cuda")
