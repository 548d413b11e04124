"""What the gates may ask of a reference, and the plain records in which it answers.

The gates reach a reference through this module alone, so a reference need not be a formula.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from kernelgate.references._arrays.libraries import on_gpu
from kernelgate.references._blocks.format import BlockFormat
from kernelgate.references._blocks.operands import BlockOperand
from kernelgate.references._evaluate.narrowed import (
    ALL_STRUCTURES,
    COMMON_STRUCTURES,
    ROUNDED_TERMS,
    STRUCTURES,
    UNIT_BITS,
    UNIT_STRUCTURES,
    MiscountedSum,
    NarrowSum,
)
from kernelgate.references._formats import FAST_MATH_BITS, Array, Format
from kernelgate.references._formula.op import Operand
from kernelgate.references._formula.options import Options
from kernelgate.references._formula.rules import Integers, Shape
from kernelgate.references._intervals.error_bounds import FAST_MATH, STRICT, ErrorBounds
from kernelgate.references._intervals.expected import Expected
from kernelgate.references._intervals.offload import Offloaded, Part, offloading

__all__ = [
    "ALL_SUM_STRUCTURES",
    "COMMON_SUM_STRUCTURES",
    "FAST_MATH",
    "FAST_MATH_BITS",
    "ROUNDED_TERMS",
    "STEP_WORK",
    "STRICT",
    "SUM_STRUCTURES",
    "UNIT_BITS",
    "UNIT_STRUCTURES",
    "AttentionInputs",
    "ErrorBounds",
    "Expected",
    "Integers",
    "MiscountedSum",
    "NarrowSum",
    "Offloaded",
    "Operand",
    "Options",
    "OutputPart",
    "Part",
    "Reference",
    "RoundingVariant",
    "Shape",
    "offloading",
    "on_gpu",
]

#: What each of `Reference.steps` costs, however small its arrays, in units of `Reference.work`.
STEP_WORK = 1 << 10

#: The ways in which a simulated sum may group its terms, such as "a chain" and "a tree".
SUM_STRUCTURES = tuple(STRUCTURES)
#: The diagnosis of a failure tries more of them, and the common ones in more ways.
ALL_SUM_STRUCTURES, COMMON_SUM_STRUCTURES = tuple(ALL_STRUCTURES), tuple(COMMON_STRUCTURES)


@dataclass(frozen=True)
class OutputPart:
    """A part of one output that is small enough to simulate at once."""

    #: Selects the part from the output's array.
    index: tuple[Any, ...]
    #: How many terms one simulation adds, as a measure of its cost.
    terms: int
    #: Returns the part's values before their store, with a fault in the sums behind them.
    simulate: Callable[[NarrowSum | MiscountedSum], Array]
    #: How many sums those are, for a fault's `only`.
    sums: int = 1


@dataclass(frozen=True)
class RoundingVariant:
    """The reference as it would be with one rounding point switched on or off."""

    point: str
    #: The `rounds=` that declares it. `point` is among them if it was switched on.
    rounds: list[str]
    op: "Reference"


@dataclass(frozen=True)
class AttentionInputs:
    """The inputs that an attention's keys and values come from."""

    keys: str
    #: The dimension of `keys` that the softmax runs along.
    along: str
    values: Set[str]


class Reference(Protocol):
    """What a right kernel computes, and what the gates must know to choose its inputs.

    A shape gives a size to each name in `dims`. Values are arrays with the axes of their operand: float64, or
    the type of a 64-bit integer among `exact_inputs`.

    Some members name a *safe* answer, which a reference may give if it cannot tell the true one. That costs time, or
    detail in a failure, but never causes a false alarm.
    """

    # The signature.

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of all dimensions."""

    @property
    def inputs(self) -> Mapping[str, Operand]: ...

    @property
    def outputs(self) -> Mapping[str, Operand]: ...

    @property
    def accum(self) -> Format:
        """The declared accumulator of sums."""

    @property
    def options(self) -> Options:
        """What else is declared to be less exact on purpose."""

    @property
    def integers(self) -> Mapping[str, Integers]:
        """The valid values of each integer input that cannot take all those of its type."""

    @property
    def exact_inputs(self) -> Set[str]:
        """The integer inputs that may pass 2^24, since they are used in exact arithmetic. Safe: none."""

    def nearest_fit(self, shape: Shape) -> Shape:
        """Return the shape with its sizes rounded up to where the reference has a meaning, and derived ones set."""

    # The right answer.

    def expect(
        self, values: Mapping[str, Array], shape: Shape, error_bounds: ErrorBounds, accumulator: Format | None = None
    ) -> Mapping[str, Expected]:
        """Return the intervals of each output. Sums use `accum`, unless another `accumulator` is given."""

    def sets_at_once(self, shape: Shape) -> int:
        """Return how many sets of values `expect_each` takes in little more time than one. Safe: 1."""

    def expect_each(
        self, sets: Sequence[Mapping[str, Array]], shape: Shape, error_bounds: ErrorBounds
    ) -> list[Mapping[str, Expected]]:
        """Return what `expect` does for each set. It is called only with 2 to `sets_at_once` of them."""

    def declared_bits(self, output: str) -> int:
        """Return the fewest bits that the declaration lets any step behind a floating-point output keep."""

    def operand_bits(self, output: str) -> int | None:
        """Return the bits that a term keeps once it is cut or rounded, or None if plain inputs keep it exact."""

    # The structure, from which the gates derive inputs.

    @property
    def batch_dims(self) -> tuple[str, ...]:
        """The dimensions of all outputs whose entries depend on neither each other nor their index. Safe: none.

        The gates evaluate a few unique entries, and repeat them to make a large launch.
        """

    @property
    def grouped_dims(self) -> Mapping[str, str]:
        """Pairs that act as one batch dimension, as each kv head does with the heads that share it. Safe: none."""

    @property
    def table_dims(self) -> tuple[str, ...]:
        """The dimensions that only an index input looks up, so that a few entries can stand for all. Safe: none."""

    @property
    def reduced_dims(self) -> Mapping[str, tuple[str, ...]]:
        """For each input, those of its dimensions along which its values are combined."""

    def row_dims(self, name: str) -> tuple[str, ...]:
        """Return those of an input's reduced dimensions along which one input pattern runs, mostly just the first."""

    @property
    def summed_outputs(self) -> tuple[str, ...]:
        """The outputs that depend on a floating-point sum. Gate 4 applies to these."""

    @property
    def variance_dims(self) -> tuple[str, ...]:
        """The dimensions along which a variance is taken whose intervals honour `ErrorBounds.one_hot_updates`."""

    @property
    def quantised(self) -> Mapping[str, BlockFormat]:
        """The inputs that the kernel itself quantises. Safe: none."""

    @property
    def decay_inputs(self) -> Set[str]:
        """The inputs from which a scan's decays are made. Safe: none."""

    def attentions(self, output: str) -> Sequence[AttentionInputs]:
        """List the attentions behind an output whose keys come from an input. Safe: none."""

    def layers(self, output: str) -> Sequence[str]:
        """Return in order the inputs that are matrices, if an output is behind a chain of products. Safe: none."""

    def layer_widths(self, values: Mapping[str, Array], shape: Shape, output: str) -> Sequence[float]:
        """Return the usual relative width of the intervals after each of `layers`."""

    # Costs, which decide how many cases fit a budget. They must depend on nothing but the shape.

    def elements(self, shape: Shape) -> int:
        """Return how many elements all the operands hold."""

    def multiply_adds(self, shape: Shape) -> int:
        """Return how many terms all the matrix products add."""

    def work(self, shape: Shape) -> float:
        """Return roughly what one step of `expect` costs, in elements."""

    @property
    def steps(self) -> int:
        """How many steps `expect` takes."""

    # What gate 4 and the diagnosis of a failure need.

    def output_parts(self, values: Mapping[str, Array], shape: Shape, output: str) -> Iterator[OutputPart]:
        """Yield parts that together make up one of `summed_outputs`, each ready to simulate narrow sums."""

    def rounding_variants(self) -> Iterator[RoundingVariant]:
        """Yield a variant for each rounding point that a user may declare. Safe: none."""

    def inputs_of(self, output: str) -> set[str]:
        """Return the inputs that an output depends on. Safe: all."""

    # For evaluating on other cores.

    def without_user_code(self) -> "Reference":
        """Return a copy for another process, which can unpickle it without importing anything that a user wrote.

        It need not offer `redeclared` or `rounding_variants`. If it cannot be pickled, all intervals are computed in
        this process.
        """


class DeclaredReference(Reference, Protocol):
    """What a declaration and a receipt ask of a reference, beyond what the gates do."""

    @property
    def name(self) -> str: ...

    @property
    def operands(self) -> Mapping[str, Operand]:
        """The inputs and then the outputs."""

    @property
    def blocks(self) -> Mapping[str, BlockOperand]:
        """The operands that are in a block format. Their own `inputs` and `outputs` stand for them among the op's."""

    @property
    def parameters(self) -> Mapping[str, Any]:
        """The values, such as `eps`, that a launcher may name."""

    @property
    def defaulted(self) -> Set[str]:
        """The parameters that the declaration left at their defaults."""

    @property
    def fixed_sizes(self) -> Mapping[str, int]:
        """The dimensions whose sizes the reference sets, so that no served shape gives them."""

    @property
    def free_dims(self) -> tuple[str, ...]:
        """The dimensions whose sizes a served shape gives."""

    @property
    def derived_dims(self) -> tuple[str, ...]:
        """The dimensions whose sizes follow from the others', as a convolution's output's do."""

    def at(self, served: Sequence[Shape]) -> "DeclaredReference":
        """Return the reference for these shapes. Until then, it need offer only `free_dims` and `fixed_sizes`."""

    def shape_error(self, shape: Shape) -> str | None:
        """Say why the reference has no meaning at a shape, or return None."""

    @property
    def rounds(self) -> Collection[str]:
        """The rounding points that a kernel must take."""

    @property
    def may_round(self) -> Collection[str]:
        """Those that it may take or leave."""

    @property
    def digest(self) -> str:
        """A hash of all that decides the intervals, but for `accum` and `options`. Receipts store it."""

    @property
    def all_rounded_digest(self) -> str | None:
        """The `digest` with every rounding point on, which no choice of them changes. None if there are none."""

    def without_user_code(self) -> "DeclaredReference": ...

    def redeclared(self, **options: Any) -> "DeclaredReference | None":
        """Return the same op with some options changed, such as `accum` or `matmul`. Safe: None.

        Return None if a user could not declare that: the op refuses it, or has a parameter of that name.
        """

    def parameter_variants(self) -> Iterator[tuple[str, Any, "DeclaredReference"]]:
        """Yield each parameter that takes one of a few values, with another of them and the op that it gives."""

    @property
    def file(self) -> Path | None:
        """The file that defines it, for a receipt to pin."""
