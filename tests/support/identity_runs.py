"""What the tests of `kernelgate identity` share."""

import json
import os
import subprocess
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

from support import commands
from support.paths import ROOT

FROZEN = ROOT / "tests" / "frozen" / "identity-v1"
PTX = """
.version 8.0
.target sm_80
.address_size 64
.visible .entry {name}(.param .u64 out) {{
    .reg .b64 %rd<2>;
    ld.param.u64 %rd1, [out];
    st.global.u32 [%rd1], {value};
    ret;
}}
"""


def ptx(value=1, name="fill"):
    return PTX.format(name=name, value=value)


@dataclass
class Run:
    status: int
    text: str
    errors: str
    receipt: dict | None = None

    @property
    def predicate(self):
        return self.receipt["predicate"]

    @property
    def outcomes(self):
        """By image and chip, "pass", "not run" or the first reason for a failure."""
        return {
            check["id"]: check["findings"][0]["reason"] if check["findings"] else check["outcome"]
            for check in self.predicate["checks"]
        }

    @property
    def controls(self):
        return {control["id"].split("-", 3)[3]: control for control in self.predicate["controls"]}


def command(*words):
    return Run(*commands.command(*words))


def identity(*words):
    with tempfile.TemporaryDirectory() as folder:
        receipt = Path(folder, "receipt.json")
        run = command("identity", *words, "--receipt", receipt)
        run.receipt = json.loads(receipt.read_text()) if receipt.exists() else None
    return run


class Repository:
    def __init__(self, path):
        self.path = path
        path.mkdir(exist_ok=True)
        self.git("init", "--initial-branch=main")

    def git(self, *words):
        variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        author = ["-c", "user.name=A", "-c", "user.email=a@example.org"]
        return subprocess.run(
            ["git", *author, *words],
            cwd=self.path,
            env=variables | {"GIT_CONFIG_GLOBAL": os.devnull},
            capture_output=True,
            text=True,
            check=True,
        ).stdout.strip()

    def write(self, files):
        """None removes a file, and a pair of texts edits it."""
        for name, text in files.items():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if text is None:
                path.unlink()
            elif isinstance(text, tuple):
                assert text[0] in path.read_text()
                path.write_text(path.read_text().replace(*text))
            else:
                path.write_text(textwrap.dedent(text))

    def commit(self, files):
        self.write(files)
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message=change")
        return self.git("rev-parse", "HEAD")
