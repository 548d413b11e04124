"""`kg.op`, which turns a Python function into an op template."""

import functools
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kernelgate.references._blocks.format import BlockFormat
from kernelgate.references._blocks.language import BlockLanguage
from kernelgate.references._blocks.names import BLOCK_FORMATS, block_format, names_block_format
from kernelgate.references._blocks.operands import WRITTEN_FORMATS, BlockOperand
from kernelgate.references._errors import DeclarationError, require_known
from kernelgate.references._formats import F32, FLOATS, FORMATS, Format, with_precision
from kernelgate.references._formula.graph import Node, as_node
from kernelgate.references._formula.op import Operand
from kernelgate.references._formula.options import OPTION_NAMES, Options
from kernelgate.references._formula.rules import SizeRule, TiedSize
from kernelgate.references._formula_op import FormulaOp

# A launcher receives these besides the operands, so no operand, dimension or parameter may have their names.
LAUNCHER_NAMES = ("image", "scratch", "device", "setup")
_OPTIONS = ("dtype", "dtypes", "accum", "rounds", "may_round")
_ACCUMULATOR_BITS = range(4, 25)

Sizes = Mapping[str, int | Callable[..., int]]


def op(
    *, out: Mapping[str, str], sizes: Sizes | None = None, **inputs: str
) -> Callable[[Callable[..., Any]], "OpTemplate"]:
    """Declare an op by its formula.

    Describe each operand by its dimensions, as in `x="rows n"`. Add a type if it is not the op's `dtype`, as in
    `target="rows: i32"`. `out` describes the outputs in the same way. `sizes` fixes a dimension that never changes, or
    computes it from others.

    The decorated function takes `f`, the inputs by name, and any parameters. It returns the output, or a dict of them.
    `python -m pydoc kernelgate.references._formula.language` describes the functions of `f`.

    **Options.** Call the decorated function with `dtype` and its parameters to get an op. Like the built-in ops, it
    also takes `dtypes`, `quantize`, `accum`, `rounds`, `may_round`, `ties`, `matmul`, `flush_subnormals`, `fast_math`,
    `output_bits` and `output_floor`. A parameter of your own with such a name hides that option. `matmul` applies to
    every matrix product, which includes attention's two, a matrix times a vector, and a chunked scan that is written
    as linear attention.

    Three things need no declaration:

    - The compiler options `--use_fast_math`, `-ffast-math`, `-Ofast`, `-funsafe-math-optimizations`,
      `-cl-fast-relaxed-math` and `-cl-unsafe-math-optimizations` imply `fast_math=True`.
    - `-cl-finite-math-only`, `-cl-fast-relaxed-math`, `-ffinite-math-only`, `-ffast-math` and `-Ofast` imply a finite
      domain for each operand that has none. Gate 1 is then n/a, unless it has a known finding or a control.
    - Running on an MI200 (`gfx90a`) implies `flush_subnormals=True`.

    **Integers** have fp32's error bounds, so they are exact up to 2^24. These must be exact at any size:

    - an integer output that comes from integer operands alone, with no division but `//`;
    - an integer output in which floats only choose among such integers;
    - the index of `f.take`.

    A result outside the output's type must either wrap around or saturate. Write `% 2**64` or `f.minimum` to demand
    one of the two. `//` and `%` round down. An integer operand with no stated range is tested with values up to 2^24,
    or with all those of its type if exact arithmetic uses it.

    **A batch dimension** is one that every output has, and that the formula never reduces, indexes or counts along.
    """
    return lambda formula: OpTemplate(formula, inputs, out, sizes or {})


class OperandSpec(NamedTuple):
    """An operand as `kg.op` describes it. `type_name` is empty if it has the op's `dtype`."""

    dims: tuple[str, ...]
    type_name: str


class OpTemplate:
    """A formula whose types and parameters are not chosen yet. Calling it with them gives an op."""

    def __init__(
        self,
        formula: Callable[..., Any],
        inputs: Mapping[str, str],
        outputs: Mapping[str, str],
        sizes: Sizes,
    ) -> None:
        functools.update_wrapper(self, formula)
        self._formula = formula
        self._name = formula.__name__
        try:
            self._read_signature(inputs, outputs, sizes)
        except DeclarationError as error:
            raise DeclarationError(f"op {self._name}: {error}") from None

    def __call__(self, **options: Any) -> FormulaOp:
        """Trace the formula, given `dtype`, its parameters, and any of the options that every op takes."""
        try:
            require_known("option", options, [*_OPTIONS, "quantize", *OPTION_NAMES, *self._parameters])
            return self._trace(**options)
        except DeclarationError as error:
            named = DeclarationError(f"op {self._name}: {error}")
            named.choices = error.choices
            raise named from None

    def _read_signature(self, inputs: Mapping[str, str], outputs: Mapping[str, str], sizes: Sizes) -> None:
        """Check the operands against the formula's arguments, and work out its dimensions and parameters."""
        if not inputs or not isinstance(outputs, Mapping) or not outputs:
            raise DeclarationError('it needs inputs and outputs, such as x="rows n", out={"y": "rows"}')
        self._inputs = {name: parse_operand(name, text, takes_blocks=True) for name, text in inputs.items()}
        self._outputs = {name: parse_operand(name, text, takes_blocks=True) for name, text in outputs.items()}
        specs = [*self._inputs.values(), *self._outputs.values()]
        operand_dims = [dim for spec in specs for dim in spec.dims]
        self._dims = tuple(dict.fromkeys([*operand_dims, *sizes]))
        if not all(callable(size) or (isinstance(size, int) and size > 0) for size in sizes.values()):
            raise DeclarationError(f"sizes must be positive integers, or functions of other dimensions, not {sizes}")
        self._sizes = {dim: size for dim, size in sizes.items() if not callable(size)}
        self._tied = [
            TiedSize(dim, tuple(inspect.signature(size).parameters), size)
            for dim, size in sizes.items()
            if callable(size)
        ]
        for rule in self._tied:
            untied = (dim for dim in self._dims if not callable(sizes.get(dim)))
            require_known(f"dimension that the size of {rule.dim} follows from:", rule.others, untied)
        # The first argument is f.
        arguments = dict(list(inspect.signature(self._formula).parameters.items())[1:])
        if missing := [name for name in inputs if name not in arguments]:
            raise DeclarationError(f"the formula must take f and then its inputs; it lacks {', '.join(missing)}")
        self._parameters = {name: argument.default for name, argument in arguments.items() if name not in inputs}
        names = [*inputs, *outputs, *self._dims, *self._parameters, *LAUNCHER_NAMES, *_OPTIONS]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise DeclarationError(f"the name {repeated[0]!r} is reserved or used twice")

    def _trace(
        self,
        dtype: str | None = None,
        dtypes: Mapping[str, str] | None = None,
        accum: str | int = "f32",
        rounds: Sequence[str] = (),
        may_round: Sequence[str] = (),
        **given: Any,
    ) -> FormulaOp:
        """Run the formula on nodes in place of values, and return the op that holds its graph."""
        dtype = checked_dtype(dtype)
        if not isinstance(rounds, list | tuple) or not isinstance(may_round, list | tuple):
            raise DeclarationError('rounds and may_round are lists of names, such as ["normed"]')
        # A formula's own parameter wins over an option of the same name.
        chosen = {name: value for name, value in given.items() if name not in self._parameters}
        quantize = chosen.pop("quantize", None)
        options = Options(**chosen)
        parameters = {name: given.get(name, default) for name, default in self._parameters.items()}
        if missing := [name for name, value in parameters.items() if value is inspect.Parameter.empty]:
            raise DeclarationError(f"it needs {missing[0]}=")
        operands, blocks = self._operands(dtype, dtypes or {})
        quantised = self._quantised({} if quantize is None else quantize, operands)
        block_rules = [rule for block in blocks.values() for rule in block.size_rules]
        block_rules += [SizeRule(operands[name].dims[-1], each.column_step, True) for name, each in quantised.items()]
        # The rules that count blocks go last, once every other size is final.
        block_rules.sort(key=lambda rule: isinstance(rule, TiedSize))
        dims = tuple(dict.fromkeys([*self._dims, *(rule.dim for rule in block_rules)]))
        self._require_free_names(blocks, dims[len(self._dims) :])
        inputs = self._generated_inputs(operands, blocks, quantised)
        # A matrix unit never sees a part as it is stored, so the subnormals of its type mean nothing there.
        formats = {name: F32 if each.format.is_float else each.format for name, each in inputs.items()}
        formats |= {name: each.format for name, each in operands.items()} | dict.fromkeys(blocks, FLOATS[dtype])
        language = BlockLanguage(dims, FLOATS[dtype], formats, rounds, may_round)
        leaves = {name: Node("input", dims=frozenset(spec.dims), operand=name) for name, spec in self._inputs.items()}
        leaves |= {name: language._dequantised(block) for name, block in blocks.items() if not block.is_output}
        leaves |= {
            name: language._quantised(leaves[name], operands[name].dims[-1], each) for name, each in quantised.items()
        }
        try:
            returned = self._formula(language, **leaves, **parameters)
        except (TypeError, AttributeError) as error:
            # Frame 0 is this method, and frame 1 is the formula.
            line = traceback.extract_tb(error.__traceback__)[1].lineno
            advice = "a formula uses only the functions of f, and names its dimensions"
            raise DeclarationError(f"line {line}: {str(error).replace('Language.', 'f.')}; {advice}") from None
        results = self._results(returned)
        outputs: dict[str, Operand] = {}
        for name in self._outputs:
            outputs |= blocks[name].outputs if name in blocks else {name: operands[name]}
            results |= language._written(results[name], blocks[name]) if name in blocks else {}
        require_known("rounding point", [*rounds, *may_round], language._rounding_points)
        traced = FormulaOp(
            name=self._name,
            file=Path(inspect.getfile(self._formula)).resolve(),
            inputs=inputs,
            outputs=outputs,
            results=results,
            dims=dims,
            fixed_sizes=self._sizes,
            parameters=parameters,
            defaulted=frozenset(parameters.keys() - given.keys()),
            rounds=tuple(rounds),
            may_round=tuple(may_round),
            accum=accumulator(accum),
            options=options,
            integers=language._integers,
            size_rules=(*self._tied, *language._size_rules, *block_rules, *self._tied),
            rounding_points=tuple(language._rounding_points),
            blocks=blocks,
            quantised=quantised,
            retrace=functools.partial(
                self, dtype=dtype, dtypes=dtypes, accum=accum, rounds=rounds, may_round=may_round, **given
            ),
        )
        _require_a_use(traced)
        return traced

    def _operands(self, dtype: str, dtypes: Mapping[str, str]) -> tuple[dict[str, Operand], dict[str, BlockOperand]]:
        """Return the plain operands and those in a block format, each with its type in `dtypes`, or else its own."""
        specs = self._inputs | self._outputs
        if not isinstance(dtypes, Mapping):
            raise DeclarationError('dtypes maps operands to types, such as {"x": "f32"}')
        require_known("operand in dtypes", dtypes, specs)
        operands, blocks = {}, {}
        for name, (dims, own_type) in specs.items():
            chosen = dtypes.get(name, own_type or dtype)
            _require_type(name, chosen, takes_blocks=True)
            if chosen in FORMATS:
                operands[name] = Operand(name, dims, FORMATS[chosen])
            else:
                blocks[name] = BlockOperand(name, dims, block_format(chosen), FLOATS[dtype], name in self._outputs)
        return operands, blocks

    def _quantised(self, quantize: object, operands: Mapping[str, Operand]) -> dict[str, BlockFormat]:
        """Read `quantize=`."""
        if not isinstance(quantize, Mapping):
            raise DeclarationError('quantize maps inputs to block formats, such as {"a": "q8_0"}')
        rows = (name for name, each in operands.items() if name in self._inputs and each.dims and each.format.is_float)
        require_known("floating-point input in quantize", quantize, rows)
        formats = {name: block_format(text) for name, text in quantize.items() if names_block_format(text)}
        for name, text in quantize.items():
            if name not in formats or formats[name].least_peak is None:
                raise DeclarationError(f"quantize takes {WRITTEN_FORMATS}, not {text!r}")
        return formats

    def _generated_inputs(
        self, operands: Mapping[str, Operand], blocks: Mapping[str, BlockOperand], quantised: Mapping[str, BlockFormat]
    ) -> dict[str, Operand]:
        """Return the inputs that the gates generate. An operand in a block format is replaced by its parts."""
        inputs: dict[str, Operand] = {}
        for name in self._inputs:
            if name in blocks:
                inputs |= {part.name: part for part in blocks[name].inputs.values()}
            elif name in quantised:
                sizes = quantised[name].column_step, quantised[name].code_values.largest
                inputs[name] = replace(operands[name], quantised=sizes)
            else:
                inputs[name] = operands[name]
        return inputs

    def _require_free_names(self, blocks: Mapping[str, BlockOperand], new_dims: Sequence[str]) -> None:
        """Refuse a formula that already uses a name that a block format needs, such as `b_scales`."""
        brought = [*new_dims, *(part.name for block in blocks.values() for part in block.inputs.values())]
        brought += [
            name for block in blocks.values() for name in (*block.buffer_names, *block.outputs) if name != block.name
        ]
        if taken := {*self._inputs, *self._outputs, *self._dims, *self._parameters}.intersection(brought):
            raise DeclarationError(f"a block format needs the name {min(taken)!r}, which the formula already has")

    def _results(self, returned: object) -> dict[str, Node]:
        """Return the node of each output, after checking that it has the declared dimensions."""
        if not isinstance(returned, Mapping):
            returned = {next(iter(self._outputs)): returned}
        if set(returned) != set(self._outputs):
            raise DeclarationError(f"the formula must return a dict of {', '.join(self._outputs)}")
        results = {name: as_node(returned[name]) for name in self._outputs}
        for name, (dims, _) in self._outputs.items():
            if results[name].dims != set(dims):
                found = " ".join(dim for dim in self._dims if dim in results[name].dims)
                raise DeclarationError(f"{name} is declared as [{' '.join(dims)}], but the formula gives [{found}]")
        return results


def _require_a_use(op: FormulaOp) -> None:
    """Refuse an option that would change nothing, since its author expects it to."""
    if op.options.ties == "last" and not any(node.kind in ("argmax", "top_places") for node in op.nodes):
        raise DeclarationError("ties= is for an op that gives the index of a largest value")
    if op.options.matmul and op.with_cuts is op:
        raise DeclarationError("matmul= is for an op with a sum of floating-point products, such as f.sum(a * b, 'k')")
    if op.options.flush_subnormals and op.with_cuts is op:
        raise DeclarationError("flush_subnormals= is for an op with a matrix product in f16")


def _require_type(name: str, text: object, *, takes_blocks: bool) -> None:
    if not names_block_format(text):
        require_known(f"type for {name}", [text], [*FORMATS, *(BLOCK_FORMATS if takes_blocks else ())])
    elif not takes_blocks:
        raise DeclarationError(f"{name} cannot be in {text}: only the operands of a formula take a block format")


def parse_operand(name: str, text: object, *, takes_blocks: bool = False) -> OperandSpec:
    """Read a description such as "rows n" or "rows: i32"."""
    described, _, type_name = str(text).partition(":")
    dims = tuple(described.replace(",", " ").split())
    if not isinstance(text, str) or len(set(dims)) < len(dims) or not all(map(str.isidentifier, (name, *dims))):
        raise DeclarationError(f'{name}={text!r} must name distinct dimensions, such as "rows n" or "rows: i32"')
    if type_name.strip():
        _require_type(name, type_name.strip(), takes_blocks=takes_blocks)
    return OperandSpec(dims, type_name.strip())


def checked_dtype(dtype: str | None) -> str:
    """Return the name in `dtype=`, which every op needs."""
    if dtype is None:
        raise DeclarationError(f"it needs dtype=, one of {', '.join(FLOATS)}")
    require_known("dtype", [dtype], FLOATS)
    return dtype


def accumulator(accum: str | int) -> Format:
    """Return the format that `accum=` names, by its type or its number of bits."""
    if isinstance(accum, int):
        if accum not in _ACCUMULATOR_BITS:
            raise DeclarationError(f"accum={accum} must be a type, or from 4 to 24 bits")
        return with_precision(accum)
    require_known("accum", [accum], FLOATS)
    return FLOATS[accum]
