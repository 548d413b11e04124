"""Read PTX's functions and variables, ignoring comments, line tables, spacing, and the numbers of labels."""

import re

from kernelgate._identity.code.graph import REST, CodeGraph, CodeNode, NodeKind
from kernelgate._identity.code.names import ASSERT_HANDLERS, stable_name, without_folder
from kernelgate.runners._ptx.reading import FUNCTION, HEADER, NAME, WORD, ptx_items, ptx_text

_PARAMETER = re.compile(r"(.+)_param_(\d+)")
_LABEL = re.compile(rf"(?<![\w$.:])({WORD})\s*:(?!:)")
# Compilers number these across the file.
_NUMBERED = re.compile(r"\$L__\w+|L?BB\d+_\d+|__local_depot\d+|prototype_\d+|\$L_brx_\d+")
_SPACING = re.compile(r" (?![\w$%.])|(?<![\w$%.]) ")
_LITERAL = re.compile(r"(.*\.b8 \S+)\[\d+\]=\{([\d,]+)\};")


def read_ptx(data: bytes, origin: str) -> CodeGraph:
    """Return the graph of a PTX module."""
    text = ptx_text(data)
    rest = CodeNode(REST, "constant")
    rest.add("target", [_without_spacing(line) for line in HEADER.findall(text)])
    items = list(ptx_items(HEADER.sub(" ", text)))
    defined = {name for name, _, body in items if body}
    nodes: dict[str, CodeNode] = {}
    for name, head, _ in items:
        if name and name not in nodes:
            nodes[name] = CodeNode(stable_name(name), "function" if name in defined else _kind(head), name)
    asserts = any(name in nodes for name in ASSERT_HANDLERS)
    for name, head, body in items:
        node = nodes.get(name, rest)
        numbers: dict[str, int] = {}
        if body:
            signature, bracket, directives = _renamed(head, node, nodes, numbers).rpartition(")")
            node.add("parameters", signature)
            node.add("launch bounds", bracket, directives)
            node.add("instructions", _renamed(_without_unused_labels(body), node, nodes, numbers))
        elif ".alias" in head:
            rest.add("aliases", _renamed(head, rest, nodes, numbers), stable_name(name))
        elif name not in defined:
            declaration = _renamed(head, node, nodes, numbers)
            node.add("data", _without_folder(declaration) if asserts and not node.name else declaration)
    return CodeGraph([node for node in nodes.values() if node.kind != "external"], rest)


def _kind(declaration: str) -> NodeKind:
    if ".extern" in declaration or FUNCTION.search(declaration):
        return "external"
    return "variable" if ".global" in declaration else "constant"


def _without_unused_labels(body: str) -> str:
    """Remove the labels that nothing jumps to, which line tables bring."""
    used = set(NAME.findall(_LABEL.sub(" ", body)))
    return _LABEL.sub(lambda label: label[0] if label[1] in used else " ", body)


def _renamed(text: str, node: CodeNode, nodes: dict[str, CodeNode], numbers: dict[str, int]) -> str:
    """Return `text` with other nodes and labels numbered by first use, and link `node` to those nodes."""

    def rename(found: re.Match[str]) -> str:
        word = found[0]
        if word == node.symbol:
            return "$$self"
        if word in nodes or _NUMBERED.fullmatch(word):
            if word not in numbers:
                numbers[word] = len(numbers)
                if word in nodes:
                    node.links.append((str(numbers[word]), nodes[word]))
            return f"$${numbers[word]}"
        parameter = _PARAMETER.fullmatch(word)
        if parameter and parameter[1] == node.symbol:
            return f"$$param{parameter[2]}"
        return stable_name(word) or word

    return _without_spacing(NAME.sub(rename, text))


def _without_spacing(text: str) -> str:
    return _SPACING.sub("", " ".join(text.split()))


def _without_folder(declaration: str) -> object:
    """Return what to digest for a declaration: itself, or for a source's path, the file's name alone."""
    literal = _LITERAL.fullmatch(declaration)
    if literal is None:
        return declaration
    content = bytes(int(number) & 0xFF for number in literal[2].split(","))
    return (literal[1], without_folder(content)) if content.rfind(b".") > 0 and b"\0" not in content else declaration
