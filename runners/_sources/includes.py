"""A scan of C text for the files that it may include, whatever the #if around them."""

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
