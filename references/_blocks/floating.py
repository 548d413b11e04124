"""Formats whose codes are small floating-point numbers: MXFP4, MXFP8, NVFP4 and FP8 with fp32 scales."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from kernelgate.references._blocks.bits import packed, padded, transposed
from kernelgate.references._blocks.format import SCALE_RULES, BlockFormat, Part, integers
from kernelgate.references._errors import DeclarationError, require_known
from kernelgate.references._formats import F32, FORMATS, Array, Format

_E2M1 = integers(0, 15)
_E2M1_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# It is held in fp32 until it is laid out, since its byte is that of fp32's exponent.
_E8M0 = Format("e8m0", "float32", 2.0**-127, 2.0**127, 1, -127, has_infinity=False)
_UNSIGNED_E4M3 = replace(FORMATS["e4m3"], name="ue4m3", lowest=0.0)
_FP8_TYPES = ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")


def mxfp4(swizzled: bool = False, scale: str = "floor") -> BlockFormat:
    """Return OCP's format of E2M1 codes, with a power of two for each 32."""
    return _microscaled({"codes": _E2M1, "scales": Part(_E8M0, 32)}, 32, swizzled, rule=scale)


def mxfp8(codes: str = "e4m3", swizzled: bool = False, scale: str = "floor") -> BlockFormat:
    """Return OCP's format of FP8 codes, with a power of two for each 32."""
    require_known("type of codes", [codes], _FP8_TYPES[:2])
    return _microscaled({"codes": Part(FORMATS[codes]), "scales": Part(_E8M0, 32)}, 32, swizzled, rule=scale)


def nvfp4(swizzled: bool = False, global_scale: float = 1.0, eps: float = 0.0) -> BlockFormat:
    """Return NVIDIA's format of E2M1 codes, with an E4M3 scale for each 16 and an fp32 one for the tensor."""
    parts = {"codes": _E2M1, "scales": Part(_UNSIGNED_E4M3, 16), "global_scale": Part(F32, None, None)}
    if not F32.smallest_normal <= global_scale <= 1 / F32.smallest_normal or not 0 <= eps < math.inf:
        raise DeclarationError("nvfp4 takes a positive global_scale that fp32 holds, and an eps that is not negative")
    return replace(_microscaled(parts, 16, swizzled, given_scale=float(global_scale)), least_peak=eps)


def fp8_block(
    rows: int = 128, columns: int = 128, codes: str = "e4m3", column_major: bool = False, eps: float = 0.0
) -> BlockFormat:
    """Return the format of FP8 codes with an fp32 scale for each tile. The last tile may have fewer rows."""
    require_known("type of codes", [codes], _FP8_TYPES)
    if rows < 1 or columns < 2 or not 0 <= eps < math.inf:
        raise DeclarationError("fp8_block takes rows from 1 on, columns from 2 on, and an eps that is not negative")
    return BlockFormat(
        {"codes": Part(FORMATS[codes]), "scales": Part(F32, columns, rows)},
        partial(_lay_out_fp8, column_major),
        column_step=columns,
        is_by_rows=rows == 1 and not column_major,
        least_peak=eps if rows == 1 else None,
        read=partial(_read_fp8, column_major) if rows == 1 else None,
    )


def _microscaled(
    parts: dict[str, Part], size: int, swizzled: bool, *, rule: str | None = None, given_scale: float | None = None
) -> BlockFormat:
    require_known("rule for the scale", [] if rule is None else [rule], SCALE_RULES)
    return BlockFormat(
        parts,
        partial(_lay_out_microscaled, swizzled),
        column_step=size,
        is_by_rows=not swizzled,
        is_e2m1=parts["codes"] is _E2M1,
        least_peak=0.0,
        scale_rule=rule,
        given_scale=given_scale,
        read=partial(_read_microscaled, size, swizzled, given_scale),
    )


def _lay_out_microscaled(swizzled: bool, codes: Array, scales: Array, **others: Array) -> dict[str, Array]:
    if scales.dtype == _E8M0.dtype:
        scales = (scales.view(np.uint32) >> 23).astype(np.uint8)
    return {
        "": packed(codes, 4) if codes.dtype == np.uint8 else codes,
        "_scales": _swizzled(scales) if swizzled else scales,
    } | {f"_{name}": part for name, part in others.items()}


def _swizzled(scales: Array) -> Array:
    """Pad scales to tiles of 128 rows by 4, and order each as Blackwell's tensor cores read it."""
    scales = padded(scales, 128, 4)
    *outer, rows, columns = scales.shape
    tiles = scales.reshape(*outer, rows // 128, 4, 32, columns // 4, 4)
    return tiles.swapaxes(-4, -2).reshape(scales.shape)


def _read_microscaled(
    size: int, swizzled: bool, given_scale: float | None, codes: Array, scales: Array
) -> dict[str, Array]:
    if codes.dtype == np.uint8:
        nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)
        codes = np.where(nibbles < 8, 1, -1) * _E2M1_SIZES[nibbles & 7]
    if swizzled:
        *outer, rows, columns = scales.shape
        tiles = scales.reshape(*outer, rows // 128, columns // 4, 32, 4, 4).swapaxes(-4, -2)
        scales = tiles.reshape(scales.shape)[..., : codes.shape[-2], : codes.shape[-1] // size]
    if given_scale is None:
        return {"codes": codes, "scales": np.where(scales < 255, np.exp2(scales - 127.0), np.nan)}
    return {"codes": codes, "scales": scales.astype(np.float64) * given_scale}


def _read_fp8(column_major: bool, codes: Array, scales: Array) -> dict[str, Array]:
    return {"codes": codes, "scales": transposed(scales) if column_major else scales}


def _lay_out_fp8(column_major: bool, codes: Array, scales: Array) -> dict[str, Array]:
    return {"": codes, "_scales": transposed(scales) if column_major else scales}
