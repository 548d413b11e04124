"""The comments of C text, and the literals in which their marks mean nothing."""

import re

_RAW_STRING = r'R"(?P<raw>\w*)\(.*?\)(?P=raw)"'
_STRING = r'"(?:[^"\\\n]|\\.)*"'
# After a digit, an apostrophe only separates thousands.
_CHARACTER = r"(?:(?<![0-9a-fA-F])|(?<=u8)|(?<=case))'(?:\\.|[^'\\\n])+'"
LITERAL = re.compile(f"{_RAW_STRING}|{_CHARACTER}|{_STRING}", re.DOTALL)
#: A comment has no group `kept`. A header's name may have two slashes too.
COMMENT_OR_LITERAL = re.compile(rf"(?P<kept>{LITERAL.pattern}|<[\w./+-]*>)|/\*.*?\*/|//(?:\\\n|[^\n])*", re.DOTALL)


def uncommented(text: str) -> str:
    """Replace each comment with a space."""
    return COMMENT_OR_LITERAL.sub(lambda match: match["kept"] or " ", text)
