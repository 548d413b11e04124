"""Skip a test whose compiler or other program is missing."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from kernelgate.runners._compilers import tools
from kernelgate.runners._errors import UnavailableError

from images.rebuild import search_path


def tool(name):
    """Return a program's path. NVIDIA's are also looked for in its wheels."""
    try:
        return shutil.which(name, path=search_path()) or tools.find_tool(name)
    except UnavailableError as error:
        pytest.skip(str(error))


def need(*names):
    return list(map(tool, names))


def intel_opencl_site():
    """Return the folder that, on Python's path, stands for having installed the extra `intel-opencl`."""
    prefix = Path(os.environ.get("KERNELGATE_INTEL_OPENCL", Path(sys.prefix, "intel-opencl")))
    # Debian's pip installs below `local`, into `dist-packages`.
    return next(prefix.glob("**/python*/*-packages"), None) or pytest.skip("Intel's CPU runtime is not installed")
