"""Find masked products and scans. Their kernels may multiply or skip zeros, and so differ on NaN and infinities."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from kernelgate.references._formula.graph import MatrixSides, Node
from kernelgate.references._formula.products import factors_of, is_mask, matrix_products, wrapped_by


def skipping_masked_terms(node: Node, integers: Collection[Node]) -> Node:
    """Return a node that lets a matrix product skip its zeros, if a condition on `integers` masks one of its sides."""
    if node.sides is None or node.sides.skips_zeros:
        return node
    left, right, start = node.args
    if _is_masked(left, integers):
        return replace(node, sides=MatrixSides(True, node.sides.floors))
    if _is_masked(right, integers):
        return replace(node, args=(right, left, start), sides=MatrixSides(True, node.sides.floors[::-1]))
    return node


def scanned_inputs(nodes: Sequence[Node]) -> dict[Node, list[tuple[Node, frozenset[str]]]]:
    """For each sum that is part of a scan, return the inputs that it multiplies, with the dimensions that it sums.

    A chunked kernel multiplies them by zeros that the formula may lack: a mask within a chunk, and the first state.
    """
    products = matrix_products(nodes)
    outer = {fed for each in products.values() for fed in each.feeds}
    return {
        node: [(factor, each.summed & factor.dims) for factor in each.inputs]
        for node, each in products.items()
        if each.feeds or each in outer or each.count > 1
    }


def _is_masked(side: Node, integers: Collection[Node]) -> bool:
    if side.kind == "merge":
        return _is_masked(side.args[0], integers)
    return any(
        (is_mask(factor) and factor in integers and factor.kind != "constant")
        or (factor.kind == "where" and wrapped_by(factor) is not None and factor.args[0] in integers)
        for factor in factors_of(side)
    )
