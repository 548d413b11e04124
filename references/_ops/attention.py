"""Attention, its rotary positions, and the merge of its splits."""

from kernelgate.references._define import op
from kernelgate.references._errors import DeclarationError, require_known
from kernelgate.references._formula.graph import Node, Term
from kernelgate.references._formula.language import Language

_KV = "kv_heads kv_len d"
_LAST_POSITION = 2**20


def _attend(
    f: Language,
    q: Node,
    k: Node,
    v: Node,
    length: Node | None,
    causal: bool,
    window: int | None,
    soft_cap: float | None,
    scale: float | None,
) -> Node:
    """Trace attention over the first `length` keys, or over all of them if that is None."""
    if causal not in (True, False) or (window is not None and not (causal and window >= 1)):
        raise DeclarationError("causal is True or False, and a window of at least one key needs causal=True")
    key, visible = f.position("kv_len"), None
    if length is not None:
        # Unlike a masked key, one past the length may hold anything at all.
        visible = key < length
        k, v = f.where(visible, k, 0), f.where(visible, v, 0)
    if causal:
        key_count = f.size("kv_len") if length is None else length
        # How far each key lies behind each query, where the last query stands at the last key.
        behind = f.position("q_len") - f.size("q_len") + key_count - key
        visible = behind >= 0 if window is None else (behind >= 0) & (behind < window)
    k, v = f.repeat(k, "kv_heads", "heads"), f.repeat(v, "kv_heads", "heads")
    factor: Term = f.rsqrt(f.size("d")) if scale is None else scale
    scores = f.round(f.sum(f.round(q * factor, name="query") * k, "d"), name="scores")
    if soft_cap is not None:
        scores = soft_cap * f.tanh(scores / soft_cap)
    return f.sum(f.weights(scores, "kv_len", visible) * v, "kv_len")


@op(q="heads q_len d", k=_KV, v=_KV, out={"o": "heads q_len d"})
def attention(
    f: Language,
    q: Node,
    k: Node,
    v: Node,
    causal: bool = False,
    window: int | None = None,
    soft_cap: float | None = None,
    scale: float | None = None,
) -> Node:
    """softmax(scale q k) v, where the scale is d^-1/2 unless given, and consecutive heads share a kv head.

    The causal mask aligns the last query with the last key. A window includes a query's own key. A query that sees no
    key gives 0. With a soft cap c, the scores become c tanh(scores / c).

    The rounding point "query" is after q is scaled, and "scores" is after its product with k. The probabilities may
    always be rounded to `dtype`.
    """
    return _attend(f, q, k, v, None, causal, window, soft_cap, scale)


@op(q="batch heads q_len d", k=f"batch {_KV}", v=f"batch {_KV}", lengths="batch: i32", out={"o": "batch heads q_len d"})
def batched_attention(
    f: Language,
    q: Node,
    k: Node,
    v: Node,
    lengths: Node,
    causal: bool = False,
    window: int | None = None,
    soft_cap: float | None = None,
    scale: float | None = None,
) -> Node:
    """`attention` over the first `lengths` keys of each sequence. The rest may hold anything, even NaN."""
    return _attend(f, q, k, v, f.length(lengths, "kv_len"), causal, window, soft_cap, scale)


@op(parts="splits rows d", part_lse="splits rows: f32", out={"o": "rows d", "lse": "rows: f32"})
def merge_attention(f: Language, parts: Node, part_lse: Node) -> dict[str, Node]:
    """Join splits of attention by their log-sum-exp.

    A split whose part_lse is -Inf is empty, and its part may hold anything. If all are, o is 0 and lse is -Inf.
    """
    is_empty, all_empty = part_lse <= -f.inf, f.max(part_lse, "splits") <= -f.inf
    o = f.sum(f.softmax(part_lse, "splits") * f.where(is_empty, 0, parts), "splits")
    return {"o": f.where(all_empty, 0, o), "lse": f.where(all_empty, -f.inf, f.logsumexp(part_lse, "splits"))}


@op(x="tokens heads d", positions="tokens: i32", out={"y": "tokens heads d"})
def rope(f: Language, x: Node, positions: Node, pairing: str, base: float = 10000) -> Node:
    """Rotate pair i by positions * base^(-2i / d), for positions up to 2^20.

    With pairing="halves", i and i + d/2 are a pair, and with "adjacent", 2i and 2i + 1.
    The rounding point "table" is for the sines and cosines, and "products" for each of the two terms.
    """
    require_known("pairing", [pairing], ("halves", "adjacent"))
    f.multiple("d", 2)
    index, half = f.position("d"), f.size("d") // 2
    # `side` is 0 for the first element of a pair and 1 for the second, which lies `stride` further on.
    stride: Term
    if pairing == "halves":
        pair, side, stride = index % half, index // half, half
    else:
        pair, side, stride = index // 2, index % 2, 1
    angle = f.within(positions, 0, _LAST_POSITION) * f.power(base, -pair / half)
    partner = f.take(x, "d", index + stride - 2 * side * stride)
    cos, sin = f.round(f.cos(angle), name="table"), f.round(f.sin(angle), name="table")
    return f.round(x * cos, name="products") + f.round(f.where(side < 1, -partner, partner) * sin, name="products")
