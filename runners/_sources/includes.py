"""Scan C text for the files that it may include, whatever the #if around them.

A receipt pins every file that `#include`, `__has_include`, `#embed` or `-include` could reach. We search the including
file's folder, the source's folder, those of options such as `-I` and `-isystem`, and the folder that pytest started in.
A header that has appeared there since the run makes a receipt stale too.

Other modules add the files that a scan cannot find:

- The file that an `#include MACRO` names. The compiler prints that name in an extra pass, which is cached.
- The dependencies that nvcc or a C or C++ compiler lists as it compiles, but for the system's and the toolkit's.
- The files that the environment leads to. Variables such as `POCL_EXTRA_BUILD_FLAGS`, `NVRTC_APPEND_FLAGS` and `CPATH`
  are read as options. `CCC_OVERRIDE_OPTIONS` is hidden from compilers.
- A project's file that shadows a header which only the toolkit includes. `clang -M` lists such a file. For NVRTC, we
  look for every name that the toolkit's headers include.

Some sources read files that we cannot list: those with an `@file`, `-iprefix`, `--sysroot`, a precompiled header,
`.incbin`, or an `#include MACRO` that no compiler could expand. They still run, but are never cached, and their receipt
is never fresh. Name the folders with `-I` instead, and write the header's name out.

Headers may be UTF-8 with or without a BOM, UTF-16 or UTF-32, with any line endings.
"""

import re

from kernelgate.runners._sources.comments import uncommented

_DIRECTIVE = re.compile(
    r"(?:^|\*/)[ \t]*(?:#|%:)[ \t]*(?:include_next|include|import|embed)\b(.*)"
    # Libraries wrap __has_include in macros with similar names.
    r"|(?:has|HAS)_(?i:include_next|include|embed)\s*\((?=(.*))",
    re.MULTILINE,
)
_NAME = re.compile(r'\s*["<]([^">\n]+)[">]')
# The definition of such a wrapper. The scan follows its uses, so its parameter hides no file.
_WRAPPER = re.compile(r"^[ \t]*#[ \t]*define[ \t]+\w*(?:has|HAS)_(?i:include_next|include|embed)\(.*", re.MULTILINE)


def include_operands(text: str) -> list[str]:
    """Return what follows each include directive in `text`, even in a comment."""
    return [uncommented(line or rest).strip() for line, rest in _DIRECTIVE.findall(_spliced(text))]


def plain_name(operand: str) -> str | None:
    """Return the file name in `"name"` or `<name>`, or None if the operand is a macro."""
    return match[1] if (match := _NAME.match(operand)) else None


def has_macro_include(text: str) -> bool:
    """Return whether some include directive, outside comments, names its file through a macro."""
    # Removing the comments is slow, and seldom needed.
    if all(map(plain_name, include_operands(text))):
        return False
    return bool(macro_operands(uncommented(_spliced(text))))


def macro_operands(code: str) -> list[str]:
    """Return the operands that are macros, in text without comments."""
    return [operand for operand in include_operands(_WRAPPER.sub("", code)) if not plain_name(operand)]


def uncommented_lines(text: str) -> list[str]:
    """Split text into lines as a preprocessor does."""
    return uncommented(_spliced(text)).split("\n")


def _spliced(text: str) -> str:
    """Join each line that ends in a backslash to the next."""
    return text.replace("\\\n", "")
