from pathlib import Path

import pytest

import kernelgate


def pytest_configure():
    # An editable install points at one checkout, and a second one would test the first one's code.
    installed = Path(kernelgate.__file__).resolve().parent
    here = Path(__file__).resolve().parent
    if (here / "conformance").is_dir() and installed != here / "conformance":
        raise pytest.UsageError(f"kernelgate is imported from {installed}; run `pip install -e .` in {here}")
