"""C text rewritten so that a compiler prints the file name that each `#include MACRO` expands to.

NVRTC and the OpenCL drivers have no option that lists what they read, but all of them print a `#pragma message`.
"""

import re

from kernelgate.runners._sources.includes import macro_operands, uncommented_lines

_END = "kernelgate-end"
_UNKNOWN = "kernelgate-unknown"
_PRELUDE = f"""\
#define KERNELGATE_TEXT(...) #__VA_ARGS__
#define KERNELGATE_NAME(...) KERNELGATE_TEXT(kernelgate_names __VA_ARGS__)
#define KERNELGATE_END <{_END}>
#define KERNELGATE_UNKNOWN <{_UNKNOWN}>
"""
_PRINTED = re.compile(r'kernelgate_names\s*\\?["<]\s*(.+?)\s*\\?[">]')
_DIRECTIVE = re.compile(r"\s*(?:#|%:)\s*(\w*)")
# These could silence a message.
_QUIETING = re.compile(r"\s*#\s*pragma\s+(?:\w+\s+(?:system_header|diagnostic)|(?:nv_)?diag)")
_QUIETING_OPTION = re.compile(r"(?<!\S)(?:-w|--disable-warnings|-W(?!p,)\S+|--?diag-suppress[= ]\S+)(?!\S)")


def probe_of(text: str) -> str:
    """Return a source that prints its names, says that it reached its end, and then fails, which saves building it."""
    return f"{_PRELUDE}{printing_names(text)}\n{_printing('KERNELGATE_END')}\n#error This only lists headers.\n"


def probe_options(options: list[str]) -> list[str]:
    """Return the options without those that could silence a message."""
    return [rest for option in options if (rest := _QUIETING_OPTION.sub("", option).strip())]


def printing_names(text: str) -> str:
    """Put a message in front of each directive that names a file through a macro."""
    lines: list[str] = []
    open_ifs: list[int] = []
    for line in uncommented_lines(text):
        directive = match[1] if (match := _DIRECTIVE.match(line)) else ""
        at = len(lines)
        lines.append("" if _QUIETING.match(line) else line)
        if directive.startswith("if"):
            open_ifs.append(at)
        elif directive == "endif" and open_ifs:
            open_ifs.pop()
        elif directive == "elif" and open_ifs:
            at = open_ifs[-1]  # Print before the #if. An #elif is reached only past skipped text, so no macro differs.
        for operand in macro_operands(line) if directive else ():
            # What a macro's body names is known only where it is used.
            name = "KERNELGATE_UNKNOWN" if directive == "define" else _first_argument(operand)
            lines[at] = f"{_printing(name)}\n{lines[at]}"
    return "\n".join(lines)


def names_in(log: str) -> tuple[set[str], bool]:
    """Return the names in a probe's log, and whether they are all that the compiler looked for."""
    names = set(_PRINTED.findall(log))
    return names - {_END, _UNKNOWN}, _END in names and _UNKNOWN not in names


def _printing(name: str) -> str:
    return f"#pragma message(KERNELGATE_NAME({name}))"


def _first_argument(operand: str) -> str:
    """Cut an operand at the parenthesis that closes `__has_include(`, if it has one."""
    depth = 0
    for index, character in enumerate(operand):
        depth += {"(": 1, ")": -1}.get(character, 0)
        if depth < 0:
            return operand[:index]
    return operand
