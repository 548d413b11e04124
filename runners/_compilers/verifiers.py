"""Ask ptxas, spirv-val or an mlir-opt whether a module is valid."""

import re
import signal
import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kernelgate.runners._compilers import ptxas
from kernelgate.runners._compilers.tools import ToolRun, find_tool, run_tool
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._sources.files import decode_text

#: Each kind of verifier, and the backend under which its checks are listed.
KINDS = {"ptxas": "cuda", "spirv-val": "opencl", "mlir-opt": "cpu"}
GOOD = "good_module"

_SPIRV_MAGIC = 0x07230203
_OLDEST_SM = 75
_MODULE_FILE = "kernelgate-module"
_NO_DIALECT = re.compile(r"Dialect `.*' not found|unregistered dialect|dialect '.*' is unknown")
_PTX = """.version 6.0
.target sm_50
.address_size 64
.visible .entry planted() {
    .reg .f32 %f<2>;
    .reg .f64 %d;
    add.f32 %f0, %f1, OPERAND;
    ret;
}
"""


@dataclass(frozen=True)
class Verifier:
    """A program that checks IR, with its options. `program` is a name on the PATH, or a path."""

    program: str
    options: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return Path(self.program).name

    @property
    def kind(self) -> str:
        """One of `KINDS`. Each project has its own name for mlir-opt, so any unknown program is taken for that."""
        return next((kind for kind in KINDS if kind in self.name), "mlir-opt")

    def version(self) -> str:
        """Return the program's name and version, or raise `UnavailableError` if it is missing."""
        release = re.search(
            r"(?:\b[Vv]|version )(\d+\.[\d.]*\d)", run_tool([find_tool(self.program), "--version"]).output
        )
        return f"{self.name} {release[1]}" if release else self.name

    def planted(self) -> dict[str, bytes]:
        """Return the controls' modules by name: a valid one, and invalid ones that differ from it in one place."""
        if self.kind == "ptxas":
            operands = {GOOD: "%f1", "type_error": "%d"}
            return {name: _PTX.replace("OPERAND", operand).encode() for name, operand in operands.items()}
        if self.kind == "spirv-val":
            is_shader = any(api in option for option in self.options for api in ("vulkan", "opengl"))
            return {GOOD: _spirv(is_shader, result_type=2), "type_error": _spirv(is_shader, result_type=5)}
        # The builtin dialect is the only one that every mlir-opt has.
        bodies = {
            GOOD: "module @b {}",
            "symbol_defined_twice": "module @a {}",
            "unknown_dialect": '"kg.op"() : () -> ()',
        }
        return {name: f"module {{\n  module @a {{}}\n  {body}\n}}\n".encode() for name, body in bodies.items()}

    def diagnostic(self, name: str, module: bytes) -> str | None:
        """Return the verifier's diagnostic for a module, or None if it accepts the module.

        Raises `UnavailableError` if it cannot tell: it is missing, too old, or lacks a dialect.
        """
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, _MODULE_FILE).write_bytes(module)
            result = self._run(module, Path(folder))
        if not result.status:
            return None
        log = result.output.replace(_MODULE_FILE, name)
        first_error = next((line for line in log.splitlines() if re.search("error|fatal", line)), "")
        unsupported = _NO_DIALECT if self.kind == "mlir-opt" else ptxas.TOO_OLD
        if unsupported.search(first_error):
            raise UnavailableError(f"{self.name} cannot judge {name}: {first_error}")
        if result.status < 0:
            return f"{self.name} died of {signal.Signals(-result.status).name}\n{log}".strip()
        return log or f"{self.name} exited with status {result.status}"

    def _run(self, module: bytes, folder: Path) -> ToolRun:
        command = [find_tool(self.program), *self.options]
        if self.kind == "spirv-val":
            is_binary = b"\0" in module
            return run_tool([*command, _MODULE_FILE], folder) if is_binary else self._run_assembled(command, folder)
        if self.kind == "ptxas" and not any(option.startswith(("-arch", "--gpu-name")) for option in self.options):
            command.append(f"-arch={_architecture_for(module)}")
        return run_tool([*command, _MODULE_FILE, "-o", "out"], folder)

    def _run_assembled(self, command: list[str], folder: Path) -> ToolRun:
        """Assemble SPIR-V text for the verifier's target environment, and verify the binary."""
        environments = re.findall(r"--target-env[= ](\S+)", " ".join(self.options))
        options = ["--target-env", environments[-1]] if environments else []
        assembled = run_tool([find_tool("spirv-as"), *options, _MODULE_FILE, "-o", "assembled"], folder)
        return assembled if assembled.status else run_tool([*command, "assembled"], folder)


def _architecture_for(ptx: bytes) -> str:
    """Return the target that PTX states, or the oldest that ptxas still builds for, which also takes older PTX."""
    target = ptxas.target_of(decode_text(ptx)) or ""
    number = int(re.sub(r"\D", "", target) or 0)
    return target if number >= _OLDEST_SM else f"sm_{_OLDEST_SM}"


def _spirv(is_shader: bool, result_type: int) -> bytes:
    """Return a module with one empty entry point. It is valid if `result_type` is 2, the id of void."""
    main = (0x6E69616D, 0)
    # Each is an opcode and its operands: capabilities, the memory model, the entry point and its local size.
    shader = [(17, 1), (14, 0, 1), (15, 5, 1, *main), (16, 1, 17, 1, 1, 1)]
    kernel = [(17, 4), (17, 6), (14, 2, 2), (15, 6, 1, *main)]
    types = [(19, 2), (33, 3, 2), (21, 5, 32, 0)]
    function = [(54, result_type, 1, 0, 3), (248, 4), (253,), (56,)]
    words = [_SPIRV_MAGIC, 0x10000, 0, 6, 0]
    for opcode, *operands in (*(shader if is_shader else kernel), *types, *function):
        words += [(len(operands) + 1) << 16 | opcode, *operands]
    return struct.pack(f"<{len(words)}I", *words)
