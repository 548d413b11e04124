"""What a rank on another host must have in common with the one that writes the receipt."""

from kernelgate._declare.collective import Collective
from kernelgate._session.records import describe


def digests_of(declared: Collective) -> list[str]:
    """Of its declaring files and of those that it covers, wherever they lie."""
    return sorted(digest for _, digest in describe(declared.name, declared)["pins"].values())
