"""A signed receipt: a DSSE envelope whose signatures are OpenSSH's.

The envelope's payload type is `application/vnd.in-toto+json`. Each `sig` is an SSH signature (SSHSIG) of DSSE's
pre-authentication encoding, in the namespace `kernelgate`. Each `keyid` is the key's SHA-256 fingerprint.

`ssh-keygen -Y verify` can check such a signature. DSSE tools that expect a bare signature cannot.
"""

import base64
import binascii
from dataclasses import dataclass

from msgspec import Struct, field

from kernelgate.receipts._format.digest import Json
from kernelgate.receipts._format.records import from_json, to_json

PAYLOAD_TYPE = "application/vnd.in-toto+json"
MAX_SIGNATURES = 64


class _StoredSignature(Struct, kw_only=True):
    keyid: str = ""
    sig: str


class _StoredEnvelope(Struct, kw_only=True):
    """An envelope as its file has it, in base64."""

    payload_type: str = field(name="payloadType")
    signatures: list[_StoredSignature]
    payload: str


@dataclass(frozen=True)
class Signature:
    """One signature. `key` is the fingerprint that the envelope claims, and `blob` is in OpenSSH's SSHSIG format."""

    key: str
    blob: bytes


@dataclass(frozen=True)
class Envelope:
    """The bytes of a receipt, with the signatures on them."""

    payload: bytes
    signatures: tuple[Signature, ...] = ()

    @property
    def message(self) -> bytes:
        """What is signed: DSSE's pre-authentication encoding."""
        return b"DSSEv1 %d %b %d %b" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(self.payload), self.payload)

    @property
    def json(self) -> Json:
        signatures = [_StoredSignature(keyid=each.key, sig=_encoded(each.blob)) for each in self.signatures]
        stored = _StoredEnvelope(payload_type=PAYLOAD_TYPE, signatures=signatures, payload=_encoded(self.payload))
        return dict(to_json(stored))


def envelope_in(value: object) -> Envelope | None:
    """Read parsed JSON as an envelope. Return None if it is none, and raise `ValueError` if it is a malformed one."""
    if not isinstance(value, dict) or "payloadType" not in value:
        return None
    stored = from_json(value, _StoredEnvelope)
    if stored.payload_type != PAYLOAD_TYPE or "predicate" in value:
        raise ValueError("it is not a kernelgate receipt")
    if not 0 < len(stored.signatures) <= MAX_SIGNATURES:
        raise ValueError(f"an envelope must have from 1 to {MAX_SIGNATURES} signatures")
    signatures = (Signature(each.keyid, _decoded(each.sig, "signature")) for each in stored.signatures)
    return Envelope(_decoded(stored.payload, "payload"), tuple(signatures))


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _decoded(text: str, part: str) -> bytes:
    """Decode base64 in either of its alphabets, as DSSE allows."""
    try:
        return base64.b64decode(text.replace("-", "+").replace("_", "/") + "=" * (-len(text) % 4), validate=True)
    except (binascii.Error, ValueError):
        raise ValueError(f"its {part} is not base64") from None
