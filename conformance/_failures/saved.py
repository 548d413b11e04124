"""The file that saves a failing case, which runs first next time."""

import io
import json
import zipfile
from collections.abc import Mapping

import numpy as np

from kernelgate._inputs.cases import Case
from kernelgate._judge.check import CheckContext
from kernelgate.receipts._format.files import write_atomically
from kernelgate.references._formats import Array, decode

VERSION = 1
_HEADER = "kernelgate.json"


def save(context: CheckContext, case: Case, beside: Mapping[str, Array]) -> None:
    """Write a case's inputs, and the arrays `beside` them, to the check's .npz file if it has one.

    Every array is float64 or of 64-bit integers, which hold all our types exactly and need no other package to read.
    """
    if context.saved_failure is None:
        return
    header = np.array(json.dumps({"version": VERSION, "shape": case.shape}))
    arrays: dict[str, Array] = {_HEADER: header, **case.values(), **beside}
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as members:
        # `np.savez` would mistake an operand named "file" for its own argument.
        for name, array in arrays.items():
            with members.open(f"{name}.npy", "w") as member:
                np.save(member, array)
    write_atomically(context.saved_failure, archive.getvalue())


def load(context: CheckContext) -> Case | None:
    """Return the saved case, or None if there is none, it cannot be read, or the declaration no longer promises it."""
    if context.saved_failure is None or not context.saved_failure.is_file():
        return None
    kernel = context.kernel
    try:
        with np.load(context.saved_failure) as archive:
            header = json.loads(archive[_HEADER].item())
            shape = {dim: int(header["shape"][dim]) for dim in kernel.op.dims}
            if header["version"] != VERSION or not kernel.admits(shape):
                return None
            values = {name: decode(archive[name]) for name in kernel.op.inputs}
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        return None
    return Case.from_values(kernel.op, shape, values) if kernel.promises(shape, values) else None
