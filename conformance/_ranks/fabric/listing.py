"""Read the table that `show_gids` prints, in the forms in which people paste it, and write one."""

import json
import re
import unicodedata
from collections.abc import Iterable
from ipaddress import AddressValueError, IPv4Address, IPv6Address
from pathlib import Path
from typing import NamedTuple

from kernelgate._project.settings import InputError, read_input
from kernelgate.receipts._format.privacy import printable
from kernelgate.receipts._text import decode_text

_HEADER = "DEV\tPORT\tINDEX\tGID\t\t\t\t\tIPv4  \t\tVER\tDEV\n---\t----\t-----\t---\t\t\t\t\t------------  \t---\t---\n"
_NUMBER = re.compile(r"[0-9]{1,9}")
_DOTTED = re.compile(r"[0-9]+\.[0-9.]*")
_VERSION = re.compile(r"(?:RoCE)?v([0-9]+(?:\.[0-9])?)", re.IGNORECASE)
_TOTAL = re.compile(r"n_gids_found ?= ?([0-9]{1,9})")
_SEPARATORS = re.compile(r"[\s|,;*`\"\u200b\ufeff]+")
# What grep -n, mpirun or a diff puts before a device's name, with no space.
_GLUED_PREFIX = re.compile(r"^(?:.*[:>\]])?[^A-Za-z]*")
_PDSH_HOST = re.compile(r"[A-Za-z][\w.-]*:")
_GID_START = re.compile(r"(?:[0-9a-f]{4}:){2}|[0-9a-f]{4}::|::ffff:", re.IGNORECASE)


class Gid(NamedTuple):
    """One row of a GID table. `slot` is its INDEX. `version` is RoCE's, such as "v2", and empty with old drivers."""

    device: str
    port: int
    slot: int
    address: IPv6Address
    version: str
    interface: str


class GidListing(NamedTuple):
    """One rank's GID table. `stated_total` is the number in its `n_gids_found` line, if it has one."""

    name: str
    data: bytes
    gids: list[Gid]
    has_header: bool
    stated_total: int | None


def read_listing(path: Path) -> GidListing:
    """Read a listing from a file, or raise `InputError`."""
    return parse_listing(str(path), read_input(path))


def parse_listing(name: str, data: bytes) -> GidListing:
    """Parse a listing, or raise `InputError`.

    Prompts and prose around the table are skipped. A line that starts like a row must be a complete one.
    """
    text = unicodedata.normalize("NFKC", _decoded(data)).replace("\\_", "_")
    gids: dict[tuple[str, int, int], Gid] = {}
    gid: Gid | None = None
    has_header, total, host = False, None, ""
    for number, line in enumerate(text.splitlines(), 1):
        words = [word for word in _SEPARATORS.split(printable(line)) if word]
        has_header |= "DEV PORT INDEX GID" in " ".join(words).upper()
        if stated := _TOTAL.search(line):
            total = int(stated[1])
        try:
            above, gid = gid, _row(words)
            if gid is None:
                if above and not above.version and any(map(_VERSION.fullmatch, words)):
                    raise ValueError("VER stands apart from its row; was it wrapped?")
                continue
            if _PDSH_HOST.fullmatch(words[0]):
                host = host or words[0]
                if host != words[0]:
                    raise ValueError(
                        f"it holds rows of {host[:-1]} and of {words[0][:-1]}; give each rank its own file"
                    )
            if gids.setdefault((gid.device, gid.port, gid.slot), gid).address != gid.address:
                raise ValueError(
                    f"{gid.device} port {gid.port} has index {gid.slot} twice; give each rank its own file"
                )
        except ValueError as error:
            raise InputError(f"{name}: line {number}: {error}") from None
    if not gids and not has_header and total is None:
        raise InputError(f"{name}: it is not a show_gids listing: no line has DEV, PORT, INDEX and GID")
    if total and not gids:
        raise InputError(f"{name}: it says n_gids_found={total}, but no row can be read; give the table as plain text")
    if bare := _row_that_lost_its_version(list(gids.values())):
        row = f"{bare.device} port {bare.port}, index {bare.slot}"
        raise InputError(f"{name}: the row of {row} has no VER; was it wrapped or cut?")
    return GidListing(name, data, list(gids.values()), has_header, total)


def _decoded(data: bytes) -> str:
    try:
        return decode_text(data)
    except UnicodeError:
        # Latin-1 text may have no-break spaces between the columns, which must stay separators.
        is_8_bit = json.detect_encoding(data) == "utf-8"
        return data.decode("latin-1") if is_8_bit else decode_text(data, errors="replace")


def _row_that_lost_its_version(gids: list[Gid]) -> Gid | None:
    """Return an IPv4 row whose VER was cut off, which would else be taken for v2, as an old driver's rows are.

    An old driver states no version in any row, and lists each address once.
    """
    some_state_it = any(gid.version for gid in gids)
    seen = set()
    for gid in gids:
        if gid.address.ipv4_mapped and not gid.version:
            if some_state_it or gid._replace(slot=0) in seen:
                return gid
            seen.add(gid._replace(slot=0))
    return None


def _start_of_row(words: list[str]) -> int | None:
    """Return the index of the word that is DEV. Any before it are quote marks, or the prefix of a log."""
    for start in range(len(words) - 3):
        _, port, slot, gid = words[start : start + 4]
        version_follows = any(map(_VERSION.fullmatch, words[start + 4 : start + 6]))
        is_like_a_gid = _GID_START.match(gid) or (":" in gid and version_follows)
        if _NUMBER.fullmatch(port) and _NUMBER.fullmatch(slot) and is_like_a_gid:
            return start
    return None


def _row(words: list[str]) -> Gid | None:
    """Parse a line's words as a row. Return None if it is no row, and raise ValueError if it is a damaged one."""
    start = _start_of_row(words)
    if start is None:
        if any(_GID_START.match(word) for word in words) and any(_VERSION.fullmatch(word) for word in words):
            raise ValueError("a row must start with DEV, PORT, INDEX and GID; was it wrapped or cut?")
        if len(words) in (3, 4) and all(map(_NUMBER.fullmatch, words[1:3])) and "_" in words[0]:
            raise ValueError("the row has no GID; was it wrapped or cut?")
        return None
    device, port, slot, gid, *rest = words[start:]
    device = _GLUED_PREFIX.sub("", device) or device
    try:
        address = IPv6Address(gid)
    except AddressValueError:
        raise ValueError(f"{gid[:60]!r} is not a GID") from None
    if any(word.count(":") >= 2 and _GID_START.match(word) for word in rest):
        raise ValueError("it holds several rows; the line breaks were lost")
    if gid.startswith("0000:") and len(gid.rpartition(":")[2]) < 4:
        raise ValueError(f"the GID {gid} is cut short")
    # show_gids also fills the column for a GID that merely starts with zeros.
    ipv4 = str(IPv4Address(address.packed[12:]))
    if rest and _DOTTED.fullmatch(rest[0]):
        shown = rest.pop(0)
        if shown != ipv4:
            raise ValueError(f"the IPv4 column says {shown[:60]}, and the GID says {ipv4}")
    version = ""
    for index, word in enumerate(rest):
        if match := _VERSION.fullmatch(word):
            version, rest = f"v{match[1]}", rest[index + 1 :]
            break
    return Gid(device, int(port), int(slot), address, version, interface=rest[0] if rest else "")


def format_listing(gids: Iterable[Gid]) -> str:
    """Return the rows as `show_gids` would print them."""
    rows = []
    for gid in gids:
        digits, mapped = gid.address.packed.hex(":", 2), gid.address.ipv4_mapped
        ipv4 = "\t" if mapped is None else f"{mapped}  "
        rows.append(f"{gid.device}\t{gid.port}\t{gid.slot}\t{digits}\t{ipv4}\t{gid.version}\t{gid.interface}\n")
    return f"{_HEADER}{''.join(rows)}n_gids_found={len(rows)}\n"
