"""The GitHub Action. Its shell steps run here as a runner would run them, and copying stands in for artifacts."""

import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import yaml

from support.paths import ROOT
from support.projects import Project
from support.sources import SUM, row_sum
from support.tools import tool

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
INSTALL, DOWNLOAD, RUN, UPLOAD = ACTION["runs"]["steps"]
DOCUMENTED = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/guides/ci.md").read_text(), re.DOTALL)
POLICY = '[tool.kernelgate.policy]\nversion = 1\nbackends = ["opencl"]\ngates = [{}]\n'
SUCCEEDED = json.dumps({"pocl": {"result": "success", "outputs": {}}})


def run_step(step, folder, temp, github=(), **inputs):
    """Returns the status, the log and the job's summary."""
    values = {name: spec.get("default", "") for name, spec in ACTION["inputs"].items()}
    values |= {"python": sys.executable, "name": "pocl-0", "base": "", "token": "t"} | inputs
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {
        name: values[re.fullmatch(r"\$\{\{ .*inputs\.(\S+) .*}}", text)[1]] for name, text in step["env"].items()
    }
    environment = {name: value for name, value in environment.items() if not name.startswith("GITHUB_")} | dict(github)
    files = {"GITHUB_OUTPUT": temp / "output", "GITHUB_STEP_SUMMARY": temp / "summary"}
    temp.mkdir(exist_ok=True)
    for file in files.values():
        file.write_text("")
    environment |= files | {"RUNNER_TEMP": temp, "GITHUB_ACTION_PATH": ROOT}
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr, files["GITHUB_STEP_SUMMARY"].read_text()


def git(folder, *arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.invalid", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.strip()


def commit(folder):
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "change")
    return git(folder, "rev-parse", "HEAD")


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    """A project, and the folder that its gates job would upload."""
    project, temp = Project(tmp_path_factory.mktemp("project")), tmp_path_factory.mktemp("gates")
    project.write("sum.cl", SUM)
    project.write("pyproject.toml", POLICY.format(5))
    project.contract(row_sum())
    arguments = "--backend=opencl --kg-in-process -m 'gate5 and not gate1' -k 'row_sum' -o x=$(touch${IFS}ran)"
    status, log, summary = run_step(RUN, project.path, temp, command="gates", args=arguments)
    assert status == 0, log
    assert log.startswith("::stop-commands::")
    assert summary.startswith("## ✅ PASS: `pocl-0.json`")
    assert not (project.path / "ran").exists()
    return project.path, Path((temp / "output").read_text().strip().removeprefix("folder="))


@pytest.fixture
def origin(gated, tmp_path):
    shutil.copytree(gated[0], tmp_path / "origin")
    git(tmp_path / "origin", "init", "-q")
    return tmp_path / "origin"


@pytest.fixture
def verify(gated, origin, tmp_path):
    """The verify job, in a shallow clone of the last commit."""

    def run(downloads=True, **inputs):
        git(tmp_path, "clone", "-q", "--depth=1", origin.as_uri(), "checkout")
        if downloads:
            folder = DOWNLOAD["with"]["path"].replace("${{ runner.temp }}", str(tmp_path / "temp"))
            shutil.copytree(gated[1], Path(folder, "kernelgate-gates-pocl-0"))
        return run_step(
            RUN, tmp_path / "checkout", tmp_path / "temp", command="verify", **{"needs": SUCCEEDED} | inputs
        )

    return run


def test_a_sound_pull_request_passes_and_none_of_its_code_runs(gated, origin, verify, tmp_path):
    assert sorted(path.name for path in gated[1].iterdir()) == ["pocl-0.html", "pocl-0.json"]
    shutil.copy(gated[1] / "pocl-0.json", origin / "gpu run.json")
    base = commit(origin)
    (origin / "shlex.py").write_text("raise SystemExit('the checkout was imported')")
    (origin / "argparse.py").write_text("raise SystemExit('the checkout was imported')")
    shutil.copy(gated[1] / "pocl-0.json", origin / "gpu new.json")
    commit(origin)
    status, log, summary = verify(base=base, receipts="gpu *.json\n", args="--require opencl:gate5", trusted="pocl-*")
    assert status == 0, log
    assert summary.startswith("# ✅ kernelgate verified this change")
    assert "kernelgate diff: nothing got worse" in summary
    assert "`gpu new.json` is not in the base commit" in summary
    assert "3 receipts: 3 passed." in summary
    assert (tmp_path / "temp" / "kernelgate" / "verify" / "pocl-0" / "report.html").is_file()


def test_a_pull_request_cannot_relax_the_policy(gated, origin, verify):
    shutil.copy(gated[1] / "pocl-0.json", origin / "gpu.json")
    (origin / "pyproject.toml").write_text(POLICY.format("4, 5"))
    base = commit(origin)
    (origin / "pyproject.toml").write_text(POLICY.format(5))
    commit(origin)
    status, log, summary = verify(base=base, receipts="gpu.json", downloads=False)
    assert status == 1
    assert "::error title=kernelgate::kernelgate verify exited 1" in log
    assert "::warning title=kernelgate::gpu.json has regressions" in log
    assert summary.startswith("# ❌")
    assert "policy relaxed" in summary


@pytest.fixture
def reviews():
    """A stand-in for GitHub's API, with the list of approving reviews that it answers with."""
    nodes = []

    class Api(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_right = (
                asked["variables"] == {"owner": "o", "name": "r", "number": 7} and "states: APPROVED" in asked["query"]
            )
            self.send_response(200 if is_right and self.headers["Authorization"] == "Bearer t" else 403)
            self.end_headers()
            pull = {"author": {"login": "author"}, "reviews": {"nodes": nodes}}
            self.wfile.write(json.dumps({"data": {"repository": {"pullRequest": pull}}}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Api) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield nodes, {"GITHUB_GRAPHQL_URL": f"http://127.0.0.1:{server.server_port}", "GITHUB_REPOSITORY": "o/r"}
        server.shutdown()


@pytest.mark.nightly
def test_only_a_maintainers_own_approval_accepts_a_weakening(gated, origin, tmp_path, reviews):
    nodes, github = reviews
    declaration = origin / "contract_kernel.py"
    kept = declaration.read_text()
    declaration.write_text(kept + row_sum(name="second"))
    base = commit(origin)
    declaration.write_text(kept)
    commit(origin)
    shutil.copytree(gated[1], tmp_path / "temp" / "kernelgate" / "downloaded")
    # In a merge queue, only the branch's name tells which pull request it is.
    github |= {"GITHUB_REF": "refs/heads/gh-readonly-queue/main/pr-7-abc", "no_proxy": "127.0.0.1"}

    def verify(**inputs):
        return run_step(RUN, origin, tmp_path / "temp", github, command="verify", needs=SUCCEEDED, base=base, **inputs)

    def review(login, body, can_push=True, edited=None):
        return {"author": {"login": login}, "authorCanPushToRepository": can_push, "lastEditedAt": edited, "body": body}

    status, log, summary = verify()
    assert (status, "second: dropped kernel" in summary) == (1, True), log
    (line,) = re.findall(r"^kernelgate accept \S+$", summary, re.MULTILINE)
    nodes += [review("author", line), review("guest", line, can_push=False), review("owner", line, edited="later")]
    nodes += [review("owner", f"> {line}"), review("owner", f"{line}0")]
    assert verify()[0] == 1
    assert verify(args=f"--accept={line.split()[-1]}")[0] == 2
    nodes.append(review("owner", f"It is retired.\r\n{line}\r\n"))
    status, log, summary = verify()
    assert (status, "`owner` accepted the weakening" in summary, "second: dropped kernel" in summary) == (
        0,
        True,
        True,
    ), log
    status, log, _ = verify(token="other")
    assert (status, "pull-requests: read" in log) == (1, True)


@pytest.mark.parametrize("is_githubs_merge", [True, False])
def test_the_policy_is_that_of_the_first_parent_of_githubs_merge(origin, verify, tmp_path, is_githubs_merge):
    old = commit(origin)
    git(origin, "checkout", "-qb", "side")
    (origin / "notes").write_text("")
    side = commit(origin)
    git(origin, "checkout", "-q", "-")
    (origin / "pyproject.toml").write_text(POLICY.format("4, 5"))
    newer = commit(origin)
    git(origin, "merge", "-q", "--no-edit", "side")
    merge = git(origin, "rev-parse", "HEAD")
    head = side if is_githubs_merge else merge
    (tmp_path / "event").write_text(json.dumps({"pull_request": {"base": {"sha": old}, "head": {"sha": head}}}))
    github = {"GITHUB_EVENT_PATH": tmp_path / "event", "GITHUB_EVENT_NAME": "pull_request", "GITHUB_SHA": merge}
    status, log, _ = verify(base=old, github=github)
    assert (status, f"asked by {newer if is_githubs_merge else old}" in log) == (int(is_githubs_merge), True), log


def test_a_job_that_did_not_succeed_or_a_missing_receipt_blocks(origin, verify):
    commit(origin)
    needs = {result: {"result": result} for result in ("success", "skipped", "failure", "cancelled")}
    status, log, _ = verify(needs=json.dumps(needs), receipts="$(touch ran).json")
    assert status == 1
    assert re.findall("::error title=kernelgate::(.*)", log) == [
        *(f"the job {result} ended as {result}" for result in ("skipped", "failure", "cancelled")),
        "no receipt matches $(touch ran).json",
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [("--require=gate4", "not enough"), ("--help", "verify exited 2"), ("--requir=cuda", "unrecognized arguments")],
)
def test_verifys_arguments_reach_it_and_a_wrong_one_blocks(origin, verify, arguments, words):
    commit(origin)
    status, log, _ = verify(args=arguments)
    assert status == 1
    assert words in log


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (dict(command="verify", needs="{}"), "there is no receipt to verify"),
        (dict(command="verify"), "verify takes needs:"),
        (dict(command="verify", needs="{}", base="0" * 40), "cannot be fetched"),
        (dict(command="verfy"), "command is gates or verify"),
        (dict(command="gates", name="../up"), "name takes letters"),
        (dict(command="gates", args="--version"), "pytest exited 0 and left no receipt"),
    ],
)
def test_bad_inputs_fail_with_the_cause(tmp_path, inputs, words):
    status, log, _ = run_step(RUN, tmp_path, tmp_path / "temp", **inputs)
    assert status != 0
    assert words in log
    assert "Traceback" not in log


@pytest.mark.parametrize("extras", ["", "pocl,cuda", "a $(b)"])
def test_it_installs_from_its_own_path(tmp_path, extras):
    python = tmp_path / "a python"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    words = run_step(INSTALL, tmp_path, tmp_path, python=str(python), extras=extras)[1].splitlines()
    assert (words[:4], words[-1]) == (["-P", "-m", "pip", "install"], f"{ROOT}[{extras}]" if extras else str(ROOT))


def test_no_input_is_shell_text_and_each_is_documented():
    assert [step["run"] for step in (INSTALL, RUN) if "${{" in step["run"]] == []
    manual = (ROOT / "docs/guides/ci.md").read_text()
    assert [name for name in ACTION["inputs"] if f"| `{name}` |" not in manual] == []
    assert UPLOAD["with"]["name"].replace("${{ inputs.command }}", "gates").startswith(DOWNLOAD["with"]["pattern"][:-1])


def test_verify_always_runs_and_waits_for_every_job():
    for text in (DOCUMENTED[0], (ROOT / ".github" / "workflows" / "ci.yml").read_text()):
        jobs = yaml.safe_load(text)["jobs"]
        last = jobs.pop("verify")
        assert (last["if"], last["needs"]) == ("always()", list(jobs))
        assert last["steps"][-1]["with"]["needs"] == "${{ toJSON(needs) }}"


def test_actionlint_accepts_the_workflows_and_the_actions_steps(tmp_path):
    actionlint, workflows = tool("actionlint"), tmp_path / ".github" / "workflows"
    shutil.copytree(ROOT / ".github", tmp_path / ".github")
    shutil.copy(ROOT / "action.yml", tmp_path)
    git(tmp_path, "init", "-q")
    # Only of a local action does it know the inputs.
    workflow, gpu_job = (text.replace("OWNER/kernelgate@COMMIT", "./") for text in DOCUMENTED)
    (workflows / "documented.yml").write_text(workflow + gpu_job)
    # It reads the expressions of workflows alone, so the action's steps go into one.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    job = {"runs-on": "ubuntu-24.04", "steps": ACTION["runs"]["steps"]}
    (workflows / "steps.yml").write_text(yaml.dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"a": job}}))
    done = subprocess.run([actionlint, "-verbose"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
    assert "Found 0 errors in 3 files" in done.stderr
