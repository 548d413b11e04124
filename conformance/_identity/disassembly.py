"""`--diff`: show a function as text on both sides, with its resources and the data that it uses."""

import difflib
import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from kernelgate._identity.code.digests import ChipCode, chip_of, code_rows, numbered
from kernelgate._identity.code.graph import CodeNode, closure_of
from kernelgate.runners._compilers.tools import find_tool
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._images.reading import codes, usages
from kernelgate.runners._images.records import Code, ImageError
from kernelgate.runners._ptx.reading import ptx_items, ptx_text

_HINTS = {"cubin": "pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm", "hsaco": "install a recent LLVM"}
_SASS = re.compile(r"/\*[0-9a-f]{4,}\*/\s*(.*?)\s*;.*?/\* 0x(\w+) \*/\s*/\* 0x(\w+) \*/")
_AMD = re.compile(r"^\t(.*?)\s*// [0-9A-F]+: [^<\n]*", re.MULTILINE)
_ROW_BYTES = 16
_MAX_DATA_BYTES = 1 << 20


class Disassembly:
    """The functions that one side has for one chip, as text."""

    def __init__(self, chip_code: ChipCode) -> None:
        #: Why some instructions could not be disassembled.
        self.missing: set[str] = set()
        self._found: dict[str, tuple[Code, CodeNode]] = {}
        for file in chip_code.files:
            seen: Counter[str] = Counter()
            for code in codes(file):
                if chip_of(code) != chip_code.chip:
                    continue
                for name, _, node in code_rows(code, code.read()):
                    seen[name] += 1
                    self._found.setdefault(numbered(name, seen[name]), (code, node))

    def lines(self, name: str) -> list[str]:
        """Return the text of a function and of all that it reaches."""
        if name not in self._found:
            return []
        code, node = self._found[name]
        lines = list(_resources(code, node))
        for each in closure_of(node):
            if each.kind in ("function", "code"):
                lines += [f"{each.name}:", *_instructions(code, each, self.missing)]
            elif each.kind != "pointer":
                lines.append(f"{each.kind} {each.name}".strip() + ":")
            for part in sorted(each.parts.keys() - {"instructions"}):
                lines += (f"  {part}: {line}" for value in each.parts[part] for line in _shown(value))
        return lines


def unified(base: Disassembly, head: Disassembly, name: str) -> list[str]:
    """Return a unified diff of one function."""
    lines = list(difflib.unified_diff(base.lines(name), head.lines(name), "BASE", "HEAD", lineterm=""))
    return [*lines, *sorted(base.missing | head.missing)] if lines else ["the difference is in nothing that is listed"]


def _resources(code: Code, node: CodeNode) -> Iterator[str]:
    try:
        found = [usage for usage in usages(code) if usage.name == node.symbol]
    except ImageError:
        return
    for usage in found:
        fields = asdict(usage) | {"parameters": [each.size for each in usage.parameters or ()]}
        yield from (f"{field} = {value}" for field, value in fields.items() if field != "name" and value is not None)


def _instructions(code: Code, node: CodeNode, missing: set[str]) -> list[str]:
    """Return a node's instructions without their addresses, which one added instruction would all shift.

    Where they can only be shown as bytes, the reason is added to `missing`.
    """
    if code.kind == "ptx":
        texts = [head + body for name, head, body in ptx_items(ptx_text(code.read())) if name == node.symbol and body]
        return [f"  {line.strip()}" for text in texts for line in text.splitlines() if line.strip()]
    raw = [f"  {line}" for value in node.parts["instructions"] for line in _shown(value)]
    if code.kind not in _HINTS:
        return raw
    try:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "image")
            path.write_bytes(code.read())
            lines = _disassembled(code.kind, path, node.symbol)
        if not lines:
            raise UnavailableError("the disassembler shows nothing")
    except UnavailableError as error:
        missing.add(f"shown as bytes, since {error}; {_HINTS[code.kind]}")
        return raw
    return [f"  {line}" for line in lines]


def _disassembled(kind: str, path: Path, symbol: str) -> list[str]:
    if kind == "cubin":
        text = _output([find_tool("cuobjdump"), "-sass", "-fun", symbol, path.name], path.parent)
        return [f"{instruction:<60} {low} {high}" for instruction, low, high in _SASS.findall(text)]
    # A system's plain llvm-objdump is often too old for the chip.
    program = next(filter(None, (shutil.which(f"llvm-objdump-{release}") for release in range(40, 16, -1))), None)
    command = [program or find_tool("llvm-objdump"), f"--disassemble-symbols={symbol}", path.name]
    return _AMD.findall(_output(command, path.parent))


def _output(command: list[str], folder: Path) -> str:
    # cuobjdump looks for nvdisasm on the PATH.
    variables = os.environ | {"PATH": os.pathsep.join([os.path.dirname(command[0]), *os.get_exec_path()])}
    try:
        done = subprocess.run(command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise UnavailableError(f"{Path(command[0]).name} does not start: {error.strerror}") from None
    return done.stdout.decode(errors="replace")


def _shown(value: bytes) -> list[str]:
    """Return bytes as one line of text if they are printable, and else as rows of hex."""
    text = value.rstrip(b"\0").decode(errors="replace")
    if len(text) > 3 and text.isascii() and text.replace("\n", "").isprintable():
        return [text.replace("\n", "\\n")]
    starts = range(0, min(len(value), _MAX_DATA_BYTES), _ROW_BYTES)
    return [value[start : start + _ROW_BYTES].hex(" ", -4) for start in starts]
