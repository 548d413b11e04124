"""Write the text of a declaring file, with a `kg.todo` wherever only its user can know."""

import json
import keyword
import re
import textwrap
from collections.abc import Iterator, Sequence

from kernelgate._init.functions import Contents, Function
from kernelgate._init.suggestions import suggest
from kernelgate.receipts._text import abridged

_MOST_LISTED = 60
_WIDTH = 120
_INSTRUCTIONS = """\
Replace each kg.todo, and delete the declarations that you do not want. pytest fails until none is left.

`kernelgate ops` lists the ops, with the names of their operands and dimensions. A launcher takes those that it needs by
name. Where no op fits, write a formula with kg.op, or give a PyTorch function to ref.from_torch.
"""
_STREAM = re.compile(r"(?:cuda|hip)Stream_t|CUstream|\bstream$")
_LOCAL = re.compile(r"\b(?:__)?local\b.*[*\[]")


def declaration(contents: Contents, chosen: Sequence[Function], path: str) -> str:
    """Return a module that declares the chosen functions. `path` leads from it to their file."""
    lines = [f'"""{_INSTRUCTIONS}"""', "", "import kernelgate as kg"]
    lines += ["from kernelgate import references as ref  # noqa: F401", ""]
    lines += _listing(contents)
    taken = {"kg", "ref"}
    for function in chosen:
        name = re.sub(r"\W+", "_", function.short_name, flags=re.ASCII)
        while name in taken or keyword.iskeyword(name):
            name += "_"
        taken.add(name)
        lines += ["", "", *_one(contents, function, name, path)]
    return "\n".join([*lines, ""])


def _listing(contents: Contents) -> Iterator[str]:
    for title, is_kernel in (("Kernels", True), ("Host functions", False)):
        if functions := [each for each in contents.functions if each.is_kernel == is_kernel]:
            names = abridged(dict.fromkeys(each.name.partition("<")[0] for each in functions), _MOST_LISTED)
            yield from textwrap.wrap(f"{title}: {names}", _WIDTH, initial_indent="# ", subsequent_indent="#   ")
    yield "# To declare another: kernelgate init FILE --only NAME --output contract_NAME.py"


def _one(contents: Contents, function: Function, name: str, path: str) -> Iterator[str]:
    suggestion = suggest(function)
    names = suggestion.names if suggestion else []
    if suggestion and function.returns_tensor:
        names = [each for each in names if each != suggestion.output]
    sizes = ", ".join(f'"{dim}": ...' for dim in (suggestion.dims if suggestion else ("rows", "n")))
    yield "@kg.kernel("
    yield f"    {_todo(f'the op, perhaps {suggestion.call}' if suggestion else 'the op: see `kernelgate ops`')},"
    yield f"    {'library' if contents.is_library else 'source'}={_quoted(path)},"
    if not contents.is_library:
        unless = "" if contents.backend == "opencl" else ", unless compile_commands.json has them"
        yield f"    options=[],  # Your build's flags{unless}."
    yield f"    served={_todo(f'the shapes that you serve, as [{{{sizes}}}]')},"
    yield ")"
    parameters = function.parameters
    if parameters is None:
        arguments = [_todo("its arguments, each number with its type, as np.int32(n); or build the library with -g")]
    else:
        arguments = [_argument(each, names, contents.backend) for each in parameters]
    own = ["image" if function.is_kernel else "lib", *names, *(["stream"] if "stream" in arguments else [])]
    yield f"def {name}({', '.join(own)}):{'' if names else '  # Add the operands and dimensions of the op.'}"
    callee = own[0] + _selector(function)
    if function.is_kernel:
        yield f"    groups = {_todo('the number of groups, or a tuple')}"
        yield f"    threads = {_todo('the threads in a group, or a tuple')}"
        callee += "[groups, threads]"
    yield f"    {'return ' * function.returns_tensor}{callee}("
    yield from (f"        {each}," for each in arguments)
    yield "    )"


def _selector(function: Function) -> str:
    name = function.name
    if function.template:
        return f"[{_todo(f'{name}{function.template} as a string, with its template arguments')}]"
    return f".{name}" if name.isidentifier() and not keyword.iskeyword(name) else f"[{_quoted(name)}]"


def _argument(parameter: str, names: Sequence[str], backend: str) -> str:
    """Pass what has the parameter's own name, and leave the rest to the user."""
    if backend == "opencl" and _LOCAL.search(parameter):
        return f"kg.local({_todo(f'the bytes of {parameter}')})"
    declared = parameter.partition("=")[0].strip()
    if backend in ("cuda", "hip") and _STREAM.search(declared):
        return "stream"
    name = re.split(r"\W", declared)[-1]
    return name if name in names else _todo(parameter)


def _todo(what: str) -> str:
    return f"kg.todo({_quoted(what)})"


def _quoted(text: str) -> str:
    return repr(text) if '"' in text or not text.isascii() else json.dumps(text)
