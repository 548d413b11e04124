"""Declare one of PyTorch's own kernels in each of the three types."""

import torch

import kernelgate as kg

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
ROWS = {"served": [{"rows": 64, "n": 1100}], "dims": {"n": kg.dim(tile=512)}}


def subject(family, *, name=None, types=tuple(DTYPES), fault=None, known=(), shapes=ROWS, more=None, **parameters):
    """`fault` is a control as (name, gate, reason, launcher), planted in the last type.

    `known` lists what `finding` returns, and `more` holds further arguments of `kg.kernel`.
    """

    def declare(launcher):
        for dtype in types:
            planted = fault and dtype == types[-1]
            kg.kernel(
                family(dtype=dtype, **parameters),
                name=f"{name or launcher.__name__}_{dtype}",
                framework="torch",
                controls=[kg.plant(*fault[:3], launcher=fault[3])] if planted else [],
                known=[entry for finding in known for entry in finding(DTYPES[dtype])],
                **shapes,
                **more or {},
            )(launcher)
        return launcher

    return declare


def finding(reproduces, backend, **reasons):
    """Known findings, such as gate1="nan-dropped", for each type in which the plain reproduction shows it here."""

    def entries(dtype):
        if (backend == "cuda" and not torch.cuda.is_available()) or not reproduces(dtype):
            return []
        note = reproduces.__name__.replace("_", " ")
        return [kg.known(gate, reason, note, backend) for gate, listed in reasons.items() for reason in listed.split()]

    return entries
