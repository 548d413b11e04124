"""Name each weakening, and block it unless a maintainer has accepted that name."""

import re
from collections.abc import Iterable

from kernelgate._verify.policy_changes import NewWaiver
from kernelgate._verify.problems import Problem, Question
from kernelgate._verify.receipt import kernel_name
from kernelgate.receipts._compare.changes import Change, Level
from kernelgate.receipts._format.digest import sha256_of

# Too many for an author to find another weakening with the name of one that was accepted.
_NAME_DIGITS = 16
_MOST_WORDS_CHARACTERS = 48


def _name_of(weakening: Change) -> str:
    """Return the name that accepts a weakening. It changes with every detail, so it accepts no other."""
    words = re.sub(r"\W+", "-", f"{kernel_name(weakening.subject)} {weakening.what}", flags=re.ASCII).strip("-")
    digest = sha256_of(repr((weakening.subject, weakening.what, weakening.detail)).encode(errors="replace"))
    return f"{words[:_MOST_WORDS_CHARACTERS]}-{digest[:_NAME_DIGITS]}"


class Weakenings:
    """A change's weakenings, each of which is a problem unless its name is among the `accepted`."""

    def __init__(self, revision: str, accepted: Iterable[str]) -> None:
        self.revision = revision
        self._accepted = set(accepted)
        self.problems: list[Problem] = []
        #: Those of the problems that are a new waiver.
        self.new_waivers: list[Problem] = []
        self.notes: list[str] = []
        #: What does not block, and a reviewer should see.
        self.remarks: list[str] = []
        self.accepted_count = 0
        #: Whether the contracts were compared. That takes fresh receipts.
        self.is_complete = False
        self.unaccepted: list[str] = []

    def add(self, weakenings: Iterable[Change]) -> None:
        for each in weakenings:
            name, text = _name_of(each), ": ".join(filter(None, (each.subject, each.what, each.detail)))
            if each.level == Level.NOTE:
                self.remarks.append(text)
            elif name in self._accepted:
                self.accepted_count += 1
                self.notes.append(f"accepted: {text} [{name}]")
            else:
                self.unaccepted.append(name)
                self.problems.append(Problem(Question.KEPT, name, f"{text} [{name}]"))
                if isinstance(each.detail, NewWaiver):
                    self.new_waivers.append(self.problems[-1])
