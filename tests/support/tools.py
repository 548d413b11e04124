"""Skip a test whose compiler or other program is missing."""

import os
import sys
from pathlib import Path

import pytest

from kernelgate.runners._compilers import tools
from kernelgate.runners._errors import UnavailableError


def need(*programs):
    try:
        return [tools.find_tool(program) for program in programs]
    except UnavailableError as error:
        pytest.skip(str(error))


def intel_opencl_site():
    """Return the folder that, on Python's path, stands for having installed the extra `intel-opencl`."""
    prefix = Path(os.environ.get("KERNELGATE_INTEL_OPENCL", Path(sys.prefix, "intel-opencl")))
    # Debian's pip installs below `local`, into `dist-packages`.
    return next(prefix.glob("**/python*/*-packages"), None) or pytest.skip("Intel's CPU runtime is not installed")
