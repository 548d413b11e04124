"""`kernelgate ops`: the built-in ops, as a list or described in full."""

import argparse
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from kernelgate import references
from kernelgate._project.settings import InputError
from kernelgate.references._define import OperandSpec, OpTemplate
from kernelgate.references._errors import DeclarationError, require_known
from kernelgate.references._formula.op import Op

# The built-in ops that have a formula, which the collectives do not.
FORMULAS = [name for name in references.__all__ if isinstance(getattr(references, name), OpTemplate)]
# Values for the parameters that have no default, or whose default hides a rounding point.
_EXAMPLE_PARAMETERS: dict[str, Any] = {"eps": 1e-6, "nan": "first", "pairing": "halves", "weight_offset": 1}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="OP", help="describe these in full; by default, list all")
    parser.add_argument(
        "--markdown", action="store_true", help="describe them in full as Markdown; by default, every op"
    )


def run(arguments: argparse.Namespace) -> int:
    """Print a line for each op, or the full description of those that are named."""
    try:
        require_known("op", arguments.names, FORMULAS)
    except DeclarationError as error:
        raise InputError(str(error)) from None
    templates = [getattr(references, name) for name in arguments.names or FORMULAS]
    if arguments.markdown or arguments.names:
        paragraphs = [paragraph for template in templates for paragraph in _describe(template, arguments.markdown)]
        print("\n".join(paragraphs).strip())
    else:
        print("\n".join(f"{template._name:<20} {_signature(template)}" for template in templates))
    return 0


def example_op(template: OpTemplate) -> Op:
    """Trace a built-in op in f32, with example values for the parameters that need one."""
    parameters = {name: value for name, value in _EXAMPLE_PARAMETERS.items() if name in template._parameters}
    return template(dtype="f32", **parameters)


def _describe(template: OpTemplate, as_markdown: bool) -> Iterator[str]:
    """Yield the paragraphs of an op's full description."""
    parameters = ["dtype="]
    for name, default in template._parameters.items():
        parameters.append(f"{name}=" if default is inspect.Parameter.empty else f"{name}={default!r}")
    yield f"## `{template._name}({', '.join(parameters)})`\n"
    yield f"`{_signature(template)}`\n"
    yield f"{inspect.getdoc(template)}\n".replace("*", r"\*" if as_markdown else "*")
    op = example_op(template)
    lists = {
        "Batch dimensions": op.batch_dims,
        "Fixed sizes": [f"{dim}={size}" for dim, size in op.fixed_sizes.items()],
        "Rounding points": op.rounding_points,
    }
    sentences = [f"{title}: {', '.join(f'`{name}`' for name in names)}." for title, names in lists.items() if names]
    if sentences:
        yield " ".join(sentences) + "\n"


def _signature(template: OpTemplate) -> str:
    """Return an op's operands, as in "x[rows,n] -> y[rows] f32"."""
    return f"{_operands(template._inputs)} -> {_operands(template._outputs)}"


def _operands(specs: Mapping[str, OperandSpec]) -> str:
    return ", ".join(f"{name}[{','.join(spec.dims)}] {spec.type_name}".strip() for name, spec in specs.items())
