"""Learn from the compiler which files and which sides of each #if it reads, and blank the rest."""

import re
from collections.abc import Mapping
from pathlib import Path

from kernelgate._mutation.mutants import Files, Splice, spliced
from kernelgate.runners._sources.comments import COMMENT_OR_LITERAL
from kernelgate.runners._sources.syntax import blank

_COMMENT_OR_LITERAL = re.compile(COMMENT_OR_LITERAL.pattern.encode(), re.DOTALL)
_DIRECTIVE = re.compile(rb"^[ \t]*#[ \t]*(\w*)(?:\\\n|.)*", re.MULTILINE)
_OPENING = (b"if", b"ifdef", b"ifndef")
_SWITCHING = (b"elif", b"elifdef", b"elifndef", b"else")
_ANSWER = re.compile(r"kernelgate_reads((?: \d+)*) kernelgate_end")
# nvcc reads a file twice, and only the device's pass counts.
_QUESTION = """
{definitions}
#if defined(__cplusplus) && (defined(__CUDA_ARCH__) || !defined(__CUDACC__))
static_assert(0, {answer});
#elif !defined(__cplusplus)
_Static_assert(0, {answer});
#endif
"""
_DEFINITION = "#ifndef KERNELGATE_READS_{0}\n#define KERNELGATE_READS_{0}\n#endif"
_MARK = '\n#undef KERNELGATE_READS_{0}\n#define KERNELGATE_READS_{0} " {0}"\n'


class Branches:
    """The stretches of text that a preprocessor takes or leaves as a whole: files, and the sides of each #if."""

    def __init__(self, texts: Mapping[Path, bytes]) -> None:
        self._texts = texts
        self._codes = {path: _COMMENT_OR_LITERAL.sub(_without_comment, data) for path, data in texts.items()}
        #: Each with its file, start and end.
        self._spans = [(path, *span) for path, code in self._codes.items() for span in _spans(code)]

    def question(self, main: Path) -> Files:
        """Return texts with which the compiler fails at the end of a source, and names the branches that it read."""
        marks: dict[Path, list[Splice]] = {path: [] for path in self._texts}
        for number, (path, start, _) in enumerate(self._spans):
            marks[path].append(Splice(start, start, _MARK.format(number)))
        texts = {path: spliced(code, marks[path]).decode() for path, code in self._codes.items()}
        numbers = range(len(self._spans))
        names = " ".join(f"KERNELGATE_READS_{number}" for number in numbers)
        texts[main] += _QUESTION.format(
            definitions="\n".join(map(_DEFINITION.format, numbers)),
            answer=f'"kernelgate_reads" {names} " kernelgate_end"',
        )
        return tuple(texts.items())

    def read_by(self, log: str) -> set[int]:
        """Return the branches that a compiler's log names. If it names none, any of them may be read."""
        answer = _ANSWER.search(log)
        return set(map(int, answer[1].split())) if answer else set(range(len(self._spans)))

    def code(self, read: set[int]) -> dict[Path, bytes]:
        """Return the texts with blanks for comments, for the other branches, and for every directive but #define."""
        codes = {path: bytearray(code) for path, code in self._codes.items()}
        for number, (path, start, end) in enumerate(self._spans):
            if number not in read:
                codes[path][start:end] = re.sub(rb".+", blank, codes[path][start:end])
        return {
            path: _DIRECTIVE.sub(lambda match: match[0] if match[1] == b"define" else blank(match), bytes(code))
            for path, code in codes.items()
        }


def _without_comment(match: re.Match[bytes]) -> bytes:
    # A line end within a comment does not end a directive.
    return match["kept"] or b" " * len(match[0])


def _spans(code: bytes) -> list[tuple[int, int]]:
    spans, starts = [(0, len(code))], list[int]()
    for directive in _DIRECTIVE.finditer(code):
        if starts and directive[1] in (*_SWITCHING, b"endif"):
            spans.append((starts.pop(), directive.start()))
        if directive[1] in (*_OPENING, *_SWITCHING):
            starts.append(directive.end())
    return spans
