"""Find the values in a formula that a kernel computes as they are, and does not regroup into later sums."""

from collections import Counter
from collections.abc import Sequence

from kernelgate.references._formula.graph import Node

# The kinds of node whose result keeps the terms of its arguments.
_KEEPING_TERMS = frozenset(
    {"add", "negate", "product", "where", "either", "sum", "mean", "dot", "cumsum", "merge", "take", "repeat"}
    | {"move", "concatenate"}
)


def shared_nodes(nodes: Sequence[Node]) -> set[Node]:
    """Return the nodes whose elements are each used more than once.

    A kernel adds such a value up once. To merge its terms into each sum that uses it would multiply the work.
    """
    uses = [(node, arg) for node in nodes if node.kind in _KEEPING_TERMS for arg in node.args]
    counts = Counter(arg for _, arg in uses)
    return {arg for node, arg in uses if counts[arg] > 1 or _repeats(node, arg)}


def _repeats(node: Node, arg: Node) -> bool:
    if node.move is not None:
        return node.move.repeats
    return node.kind != "concatenate" and not node.dims <= arg.dims


def is_remainder(node: Node) -> bool:
    """Tell whether a node is `a % b`, which is traced as a - a // b * b but which no kernel distributes."""
    match node:
        case Node(kind="add", args=(a, Node(kind="negate", args=(Node(kind="product", args=(quotient, *_)),)))):
            return quotient.kind == "floor_divide" and quotient.args[0] is a
    return False
