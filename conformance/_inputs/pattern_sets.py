"""Which patterns the operands take together. That follows from the reference, so a user's op gets them too."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from kernelgate._declare.kernel import Kernel
from kernelgate._inputs import patterns
from kernelgate._inputs.integers import takes_large_values
from kernelgate._inputs.nonfinite import nonfinite_patterns
from kernelgate._inputs.rows import Pattern
from kernelgate.references._formats import F16
from kernelgate.references._protocol import AttentionInputs, Shape

# How many finite patterns join the few non-finite ones of an elementwise operand.
_CLEAN_ELEMENTS = 13
_INTEGER_SETS = 15
_NARROWING_ROWS = 64
_TYING_ROWS = 256
#: How many sets at the start of `whole_inputs` fill all the inputs at once.
WHOLE_INPUT_KINDS = len(patterns.WHOLE)


@dataclass(frozen=True)
class PatternSet:
    """A list of patterns for each floating-point input. Each row of an input takes the next pattern of its list."""

    #: It is hashed into the random seed, so another name gives other inputs.
    name: str
    patterns: Mapping[str, Sequence[Pattern]]
    #: The inputs whose patterns must all come up.
    focus: tuple[str, ...] = ()
    #: A small budget drops patterns at random, but never so many from the start of a list.
    essential: int = 0
    #: Whether each input goes through its list in an order of its own. Otherwise, lists of one length keep in step.
    shuffled: bool = False
    #: The integer inputs that are zero throughout, where their rules allow.
    zeroed: tuple[str, ...] = ()
    #: The dimension that rows run along in the inputs that are reduced along it, in place of their usual one.
    along: str | None = None

    @property
    def size(self) -> int:
        """How many rows it takes for every pattern to come up."""
        return max((len(self.patterns[name]) for name in self.focus), default=1)


def ordinary(kernel: Kernel) -> PatternSet:
    """Return the set that gives every input everyday values."""
    return PatternSet("ordinary", dict.fromkeys(float_inputs(kernel), patterns.ORDINARY))


def core(kernel: Kernel) -> PatternSet:
    """Return the set that shows a dropped or repeated term in the reduced inputs."""
    return _pattern_set(kernel, "core", _reduced_inputs(kernel), lambda name: patterns.CORE, essential=3)


def finite(kernel: Kernel) -> list[PatternSet]:
    """Return gate 3's sets: the core, then hard values in each input alone and in all at once."""

    def hard(name: str) -> Sequence[Pattern]:
        format = kernel.op.inputs[name].format
        if kernel.op.options.matmul == F16.name and kernel.op.reduced_dims[name]:
            # Larger values may overflow in the cut, which would leave most outputs unjudged.
            format = replace(format, largest=min(format.largest, F16.largest))
        return _applicable(kernel, name, patterns.hard(format))

    floats = float_inputs(kernel)
    sets = [core(kernel), *_whole_codes(kernel, "core")]
    sets += [_pattern_set(kernel, f"hard {name}", [name], hard) for name in floats]
    if len(floats) > 1:
        sets += [_pattern_set(kernel, "hard", floats, hard), _pattern_set(kernel, "mixed", floats, hard, shuffled=True)]
    if any(kernel.op.reduced_dims[name] and takes_large_values(kernel, name) for name in kernel.op.inputs):
        # Integers have no patterns, and one input set may hold only four of their rows.
        sets += [PatternSet(f"integers {turn}", ordinary(kernel).patterns) for turn in range(_INTEGER_SETS)]
    return sets


def whole_inputs(kernel: Kernel) -> list[PatternSet]:
    """Return the sets in which an entire input is zero, subnormal or in [0, 1): all inputs at once, then each alone.

    A scale or a fast path that a kernel derives from a whole tensor shows on no mixture of rows.
    """
    floats, others = float_inputs(kernel), ordinary(kernel).patterns
    groups = [floats] if floats else []
    if len(floats) > 1:
        groups += [[name] for name in floats]
    sets = [
        PatternSet(f"{pattern.label} in {names}", {**others, **dict.fromkeys(names, (pattern,))})
        for names in groups
        for pattern in patterns.WHOLE
    ]
    integers = [name for name in kernel.op.inputs if name not in floats]
    return sets + [PatternSet(f"zeros in {name}", others, zeroed=(name,)) for name in integers]


def nonfinite(kernel: Kernel) -> list[PatternSet]:
    """Return gate 1's sets: NaN and infinities in each input, opposite ordinary values and zeros, and then in all."""

    def mixed_in(name: str) -> Sequence[Pattern]:
        listed = _applicable(kernel, name, nonfinite_patterns(kernel.domain.get(name)))
        if kernel.op.inputs[name].format.lowest > 0:
            # E8M0 would hold an infinity as 2^127, beside which nothing is judged.
            listed = [pattern for pattern in listed if not any(map(math.isinf, pattern.nonfinite))]
        # Clean rows between them show a NaN that leaks to a neighbour.
        clean = len(listed) // 3 if kernel.op.reduced_dims[name] else _CLEAN_ELEMENTS
        return [*listed, *[patterns.NORMAL] * clean]

    names = nonfinite_inputs(kernel)
    sets = [_pattern_set(kernel, f"plants in {name}", [name], mixed_in, essential=3) for name in names]
    if len(float_inputs(kernel)) > 1:
        zeros = (patterns.ZEROS, patterns.SOME_ZEROS, patterns.NORMAL)
        for name in names:
            sets.append(_pattern_set(kernel, f"{name} opposite zeros", [name], mixed_in, zeros, shuffled=True))
    if len(names) > 1:
        sets.append(_pattern_set(kernel, "plants", names, mixed_in, shuffled=True))
    return sets


def sums(kernel: Kernel) -> list[PatternSet]:
    """Return gate 4's sets: values that make a sum's interval narrow, in all reduced inputs and then in each."""
    names = _reduced_inputs(kernel)
    in_all = _pattern_set(kernel, "sums", names, lambda name: patterns.SUMS, essential=5)
    sets = [in_all, *_whole_codes(kernel, "sums")]
    if len(names) > 1:
        for name in names:
            lists = {**in_all.patterns, **dict.fromkeys(names, patterns.SUM_PARTNERS), name: patterns.SUMS}
            sets.append(PatternSet(f"sums of {name}", lists, (name,), essential=5))
    if kernel.op.options.matmul and len(names) < len(float_inputs(kernel)):
        # An operand that may be cut after it is scaled stays exact only beside a scale such as 1.
        sets.append(
            _pattern_set(kernel, "unscaled sums", names, lambda name: patterns.SUMS, [patterns.ONES], essential=5)
        )
    return sets


def combs(kernel: Kernel, shape: Shape, terms: int) -> list[PatternSet]:
    """Return sets whose rows have so many terms at most, and between them touch every position of each longer sum.

    The long inputs take them together, as a difference needs, and then each alone, as a product needs.
    """
    op, lengths = kernel.op, {}
    for name in _reduced_inputs(kernel):
        along = math.prod(shape[dim] for dim in op.row_dims(name))
        lengths[name] = along, math.prod(shape[dim] for dim in op.reduced_dims[name]) // along
    names = [name for name in lengths if max(lengths[name]) > terms]
    stride = math.ceil(max((max(lengths[name]) for name in names), default=1) / terms)

    def phases(name: str) -> Sequence[Pattern]:
        # An input that is also reduced across its rows takes several phases with one pattern.
        draws = (
            partial(patterns.diagonal_comb, stride=stride, phase=at) for at in range(0, stride, min(lengths[name]))
        )
        return [Pattern(f"one value in {stride} among zeros", draw) for draw in draws]

    groups = [names, *([name] for name in names)] if len(names) > 1 else [[name] for name in names]
    return [_pattern_set(kernel, f"combs in {group}", group, phases, [patterns.COMB_PARTNER]) for group in groups]


def narrowing(kernel: Kernel, output: str) -> list[PatternSet]:
    """Return the sets that leave an output's sums a few terms each, along each of their dimensions, the best first."""
    op = kernel.op
    # A gradient comes last among the inputs, and the sum that is stored runs along a dimension that the output lacks.
    names = [name for name in reversed(_reduced_inputs(kernel)) if name in op.inputs_of(output)]
    rows = [(name, dim) for name in names for dim in op.reduced_dims[name]]
    rows.sort(key=lambda row: row[1] in op.outputs[output].dims)
    partners = patterns.NARROWING_PARTNERS if len(float_inputs(kernel)) > 1 else [patterns.ZEROS]
    pairs = list(itertools.product(patterns.NARROWING, partners))
    # Logarithms, as in a divergence, are NaN on all of those.
    pairs.insert(1, (patterns.POSITIVE_PAIR, patterns.POSITIVE))
    # The budget seldom lasts for all, and what fails in one place mostly fails in the next, so both lists advance.
    turns = sorted(itertools.product(range(len(pairs)), range(len(rows))), key=lambda turn: (sum(turn), turn[1]))
    return [_tied_keys(kernel, each) for each in op.attentions(output)] + [
        PatternSet(
            f"{pattern.label} in {name} along {dim}, beside {partner.label}",
            {**dict.fromkeys(float_inputs(kernel), (partner,)), name: (pattern,) * _NARROWING_ROWS},
            focus=(name,),
            along=dim,
        )
        for (pattern, partner), (name, dim) in ((pairs[pair], rows[row]) for pair, row in turns)
    ]


def _tied_keys(kernel: Kernel, attention: AttentionInputs) -> PatternSet:
    """Return the set in which an attention sees a few keys, all with one score, and the other values are zero."""
    lists = {
        **dict.fromkeys(float_inputs(kernel), (patterns.POSITIVE,)),
        **dict.fromkeys(attention.values, (patterns.VALUES_OF_TIED_KEYS,)),
        attention.keys: (patterns.TIED_KEYS,),
    }
    return PatternSet(f"ties in {attention.keys}", lists, focus=(attention.keys,), along=attention.along)


def layered(kernel: Kernel, data: Collection[str], matrices: Collection[str]) -> list[PatternSet]:
    """Return the sets in which dense data goes through sparse matrices, with each of `patterns.LAYERS`."""
    return [
        PatternSet(
            f"{layer.data.label} through {layer.matrices.label}",
            {
                name: [layer.data if name in data else layer.matrices if name in matrices else layer.others]
                for name in float_inputs(kernel)
            },
        )
        for layer in patterns.LAYERS
    ]


def weak_decays(kernel: Kernel) -> list[PatternSet]:
    """Return the set on which a scan's state lasts, so that its intervals are narrow and its carries matter."""
    names = [name for name in float_inputs(kernel) if name in kernel.op.decay_inputs]
    if not names:
        return []
    # Terms that cancel would leave the state far smaller than its errors' bound.
    weak, others = patterns.WEAK_DECAYS, [patterns.POSITIVE]
    return [_pattern_set(kernel, "weak decays", names, lambda _: weak, others, essential=len(weak))]


def tying(kernel: Kernel, bits: int) -> list[PatternSet]:
    """Return the sets whose sums lie halfway between two values of so many bits, if the formula leaves them exact."""
    pair = Pattern("two values whose sum is a tie", partial(patterns.tying_pair, bits=bits))
    return [
        _pattern_set(kernel, f"ties in {name}", [name], lambda _: [pair] * _TYING_ROWS, [patterns.ONES])
        for name in _reduced_inputs(kernel)
    ]


def swept(kernel: Kernel) -> list[PatternSet]:
    """Return the main sets of gates 1, 3 and 4. No two have the same name."""
    return [*finite(kernel), *whole_inputs(kernel), *nonfinite(kernel), *sums(kernel)]


def one_hot(kernel: Kernel) -> PatternSet:
    """Return the set whose reduced rows are zero but for their first element.

    Zeros in the other inputs let the small outputs show the sums.
    """
    others = (patterns.ZEROS, patterns.NORMAL)
    return _pattern_set(kernel, "lone", _reduced_inputs(kernel), lambda name: [patterns.ONE_HOT], others, shuffled=True)


def cancelling(kernel: Kernel) -> PatternSet:
    """Return the set whose sums are nothing but rounding errors, so that even a 16-bit output shows their order."""
    names = _reduced_inputs(kernel)

    def halves(name: str) -> Sequence[Pattern]:
        # Products cancel if just one of their factors changes its sign.
        return [patterns.OPPOSITE_HALVES if name == names[-1] else patterns.EQUAL_HALVES]

    return _pattern_set(kernel, "cancelling", names, halves)


def float_inputs(kernel: Kernel) -> list[str]:
    """Return the names of the floating-point inputs."""
    return [name for name, operand in kernel.op.inputs.items() if operand.format.is_float]


def nonfinite_inputs(kernel: Kernel) -> list[str]:
    """Return the names of the inputs whose domain allows NaN or an infinity."""
    return [name for name in float_inputs(kernel) if nonfinite_patterns(kernel.domain.get(name))]


def _whole_codes(kernel: Kernel, purpose: str) -> list[PatternSet]:
    """Return a set whose intervals are narrow though the kernel quantises some inputs, if it does."""
    lists = {
        name: [
            Pattern(
                "values that quantise exactly", partial(patterns.whole_codes, block=block, largest=top, terms=terms)
            )
            for terms in (2, None, 1, 8) * 4
        ]
        for name, operand in kernel.op.inputs.items()
        if operand.quantised
        for block, top in [operand.quantised]
    }
    name = f"whole codes for {purpose}"
    return [_pattern_set(kernel, name, list(lists), lists.__getitem__, essential=4)] if lists else []


def _reduced_inputs(kernel: Kernel) -> list[str]:
    return [name for name in float_inputs(kernel) if kernel.op.reduced_dims[name]]


def _pattern_set(
    kernel: Kernel,
    name: str,
    chosen: Sequence[str],
    patterns_of: Callable[[str], Sequence[Pattern]],
    others: Sequence[Pattern] = patterns.ORDINARY,
    *,
    essential: int = 0,
    shuffled: bool = False,
) -> PatternSet:
    """Return a set in which each `chosen` input takes `patterns_of` its name, and the rest take `others`."""
    lists = {operand: patterns_of(operand) if operand in chosen else others for operand in float_inputs(kernel)}
    focus = [operand for operand in chosen if kernel.op.reduced_dims[operand]] or chosen
    return PatternSet(name, lists, tuple(focus), essential, shuffled)


def _applicable(kernel: Kernel, name: str, listed: Sequence[Pattern]) -> Sequence[Pattern]:
    """Drop the patterns that need a row, if the input is elementwise."""
    return listed if kernel.op.reduced_dims[name] else [pattern for pattern in listed if not pattern.needs_row]
