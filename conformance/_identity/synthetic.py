"""Synthetic images, for the controls of a run whose own images are too small, too large, or only a baseline."""

import hashlib
import struct

from kernelgate._identity.code.digests import CodeSample
from kernelgate.runners._images import cubin, hsaco, zebin

_NAME, _SIZE = "synthetic", 0x10100
_HEADER_BYTES = 64
# The machine, the ABI's version and the flags: sm_90, gfx1100, and a zebin.
_TARGETS = {"cuda": (cubin.MACHINE, 8, 0x5A04), "hip": (hsaco.MACHINE, 3, 0x41), "xpu": (zebin.MACHINE, 0, 0)}


def synthetic_image(backend: str) -> CodeSample:
    """Return a well-formed ELF image with one function of arbitrary bytes, which extends past address 0x10000."""
    machine, abi_version, flags = _TARGETS[backend]
    strings = f"\0{_NAME}\0.text.{_NAME}\0.symtab\0.strtab\0.note\0".encode()
    symbols = bytes(24) + struct.pack("<IBBHQQ", 1, 0x12, 0, 1, 0, _SIZE)
    # Each section's name, type, flags and content.
    sections = [
        (f".text.{_NAME}", 1, 6, hashlib.shake_128().digest(_SIZE)),
        (".symtab", 2, 0, symbols),
        (".strtab", 3, 0, strings),
        (".note", *_metadata(backend)),
    ]
    body, table = b"", bytes(64)
    for name, kind, section_flags, content in sections:
        header = strings.index(name.encode()), kind, section_flags, _HEADER_BYTES + len(body), len(content), 3
        table += struct.pack("<IIQ8xQQI20x", *header)
        body += content
    identity = b"\x7fELF\2\1\1\0" + bytes([abi_version])
    fields = identity, 2, machine, _HEADER_BYTES + len(body), flags, 64, len(sections) + 1, 3
    return CodeSample(struct.pack("<16sHH20xQI6xHHH", *fields) + body + table, backend, _NAME, _HEADER_BYTES, _SIZE)


def _metadata(backend: str) -> tuple[int, int, bytes]:
    """Return the type, flags and content of the metadata section that the backend's reader requires."""
    if backend == "xpu":
        return zebin.ZE_INFO, 0, f"kernels:\n  - name: {_NAME}\n".encode()
    # In MessagePack, a table with an empty list of kernels.
    note = b"\x81\xaeamdhsa.kernels\x90"
    return 7, 0, struct.pack("<III8s20s", 7, len(note), 32, b"AMDGPU", note)
