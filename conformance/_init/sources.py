"""Find the functions that a C, C++, CUDA, HIP or OpenCL file defines, without its headers or its flags.

A compiler would need both. tree-sitter needs neither, and goes on after what it cannot parse. It reads the file twice:
with the file's own macros expanded, if there is a preprocessor, and as written, which has both sides of each #if.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tree_sitter import Node

from kernelgate._init.functions import TENSOR, Contents, Function
from kernelgate._project.settings import read_input
from kernelgate.runners._compilers.tools import find_tool, run_tool
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._sources.files import decode_text
from kernelgate.runners._sources.includes import uncommented_lines
from kernelgate.runners._sources.syntax import parse

BACKENDS = {".cl": "opencl", ".cu": "cuda", ".cuh": "cuda", ".hip": "hip", ".c": "cpu", ".cc": "cpu", ".cpp": "cpu"}
_MOST_BYTES = 16 << 20
_OTHER_FILES = re.compile(r"^[ \t]*#[ \t]*(?:include|include_next|import|embed|error|warning|pragma)\b.*", re.MULTILINE)
_MACRO = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(.*)", re.MULTILINE)
_NOT_IN_POCL = re.compile(
    r"cl_khr_fp16|sub_?group|work_group_(?:reduce|scan|broadcast|all|any)|\bhalf(?:\d+|\s+\w+\s*=)"
)
# Each also takes a header's macro, by its name.
_KERNEL = re.compile(r"\b__global__\b|\(\(\s*global\s*\)\)|\b(?:[A-Z]+_)*(?:KERNEL|GLOBAL)\b")
_OPENCL_KERNEL = re.compile(r"\b(?:__)?kernel\b|\b(?:[A-Z]+_)*KERNEL\b")
_MENTION = re.compile(r"[A-Za-z_]\w*|<<<")
_BODIES = ("compound_statement", "field_declaration_list")
_KEYWORDS = frozenset(("if", "for", "while", "switch", "catch", "constexpr"))


def read_source(path: Path) -> Contents:
    """Read a source's kernels and host functions. Raises `InputError` if it is too large to be one."""
    backend = BACKENDS[path.suffix]
    text = "\n".join(uncommented_lines(decode_text(read_input(path, _MOST_BYTES))))
    found = list(_functions(_expanded(text), backend))
    # As written, a function that a macro names or makes has the macro's name.
    macros = dict(_MACRO.findall(text))
    known = {*(function.short_name for function in found), *macros}
    found += [function for function in _functions(text, backend) if function.short_name not in known]
    unique = {str(function): _through_macros(function, macros) for function in found}
    return Contents(path, backend, tuple(unique.values()), needs_more_than_pocl=bool(_NOT_IN_POCL.search(text)))


def _through_macros(function: Function, macros: dict[str, str]) -> Function:
    """Add what its macros mention. One that is handed to the macro of a header has not been expanded."""
    mentions = function.mentions
    while more := {word for name in mentions & macros.keys() for word in _MENTION.findall(macros[name])} - mentions:
        mentions |= more
    return replace(function, mentions=mentions)


def _expanded(text: str) -> str:
    """Expand a file's own macros. The result is empty if there is no preprocessor, or if it fails."""
    with contextlib.suppress(UnavailableError), tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "in.c").write_text(_OTHER_FILES.sub("", text), encoding="utf-8")
        run_tool(
            [find_tool("cpp"), "-P", "-w", "-undef", "-nostdinc", "-D__cplusplus=201703L", "in.c", "out.c"], folder
        )
        if (folder / "out.c").is_file():
            return decode_text((folder / "out.c").read_bytes())
    return ""


def _functions(text: str, backend: str) -> Iterator[Function]:
    data = text.encode()
    pending = [(parse(data, is_opencl=backend == "opencl"), "")]
    while pending:
        node, scope = pending.pop()
        children = node.children
        if node.type == "function_definition" and (function := _function(node, scope, data, backend)):
            yield function
        elif node.type == "preproc_if" and _text(node.child_by_field_name("condition"), data) == "0":
            children = node.children_by_field_name("alternative")
        elif node.type == "namespace_definition" and (name := _text(node.child_by_field_name("name"), data)):
            scope += f"{name}::"
        # Where its braces do not match, a body may have swallowed the functions after it.
        if node.type != "field_declaration_list" and (node.type not in _BODIES or node.has_error):
            pending += [(child, scope) for child in reversed(children)]


def _function(node: Node, scope: str, data: bytes, backend: str) -> Function | None:
    """Describe a definition, unless a launcher could not call it."""
    declarator = node.child_by_field_name("declarator")
    while declarator is not None and declarator.type != "function_declarator":
        declarator = declarator.child_by_field_name("declarator") or next(iter(declarator.named_children), None)
    if declarator is None or node.child_by_field_name("type") is None:
        return None
    name = _text(declarator.child_by_field_name("declarator"), data).replace(" ", "")
    if not re.fullmatch(r"[A-Za-z_]\w*(?:::\w+)*(?:<.*>)?", name) or name in _KEYWORDS or name == "main":
        return None
    start = max(data.rfind(mark, 0, node.start_byte) for mark in (b";", b"}", b"{")) + 1
    head = re.sub(r"(?m)^\s*#.*", "", data[start : declarator.start_byte].decode(errors="replace"))
    mentions = frozenset(_MENTION.findall(_text(node.child_by_field_name("body"), data)))
    is_kernel = backend != "cpu" and bool((_OPENCL_KERNEL if backend == "opencl" else _KERNEL).search(head))
    # A header's macro may stand for __device__.
    is_on_device = ("__device__" in head and "__host__" not in head) or (
        backend != "cpu" and not mentions.isdisjoint(("threadIdx", "blockIdx"))
    )
    if not is_kernel and (backend == "opencl" or is_on_device):
        return None
    template = node.parent.child_by_field_name("parameters") if node.parent else None
    return Function(
        name=scope + name,
        parameters=_parameters(declarator.child_by_field_name("parameters"), data),
        is_kernel=is_kernel,
        template=_text(template, data).removeprefix("<>"),
        mentions=mentions,
        returns_tensor=bool(TENSOR.fullmatch(_text(node.child_by_field_name("type"), data))),
    )


def _parameters(node: Node | None, data: bytes) -> tuple[str, ...]:
    """Cut a list of parameters at its own commas, so that each keeps the qualifiers that were blanked."""
    if node is None:
        return ()
    commas = [child.start_byte for child in node.children if child.type == ","]
    cuts = zip([node.start_byte, *commas], [*commas, node.end_byte - 1], strict=True)
    texts = (re.sub(r"(?m)^\s*#.*", "", data[start + 1 : end].decode(errors="replace")) for start, end in cuts)
    return tuple(" ".join(text.split()) for text in texts if text.strip() not in ("", "void"))


def _text(node: Node | None, data: bytes) -> str:
    return " ".join(data[node.start_byte : node.end_byte].decode(errors="replace").split()) if node else ""
