"""`kernelgate doctor --self-test`: run our own kernels and the controls on the devices at hand, as a user's project."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

from kernelgate._cli.receipt_io import check_receipt_path, read_receipt
from kernelgate.receipts._format.outcomes import Verdict
from kernelgate.receipts._format.withdrawal import withdraw
from kernelgate.receipts._text import counted
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._registry import LIBRARY, TORCH, device_names, installed, is_built_in

#: The names of each runner's devices on each backend.
Devices = dict[tuple[str, str], list[str]]
# Each has a function of its name in controls/_self_test.py.
_WITH_OWN_KERNELS = (LIBRARY.name, TORCH.name)


def run(receipt: Path, pytest_arguments: Sequence[str]) -> int:
    """Write a receipt for the usual devices, and one more for each further kind, unless arguments choose."""
    check_receipt_path(receipt)
    receipt.parent.mkdir(parents=True, exist_ok=True)
    withdraw(receipt)
    folder = Path(tempfile.mkdtemp(prefix="kernelgate-self-test-"))
    devices = _write_project(folder, _devices())
    if not devices:
        shutil.rmtree(folder)
        print("FAIL: there is no device to test; the list above says what is missing")
        return 1
    runs = {receipt: list(pytest_arguments)}
    for backend, index in () if pytest_arguments else dict.fromkeys(_further_kinds(devices)):
        other = receipt.with_stem(f"{receipt.stem}-{backend}-{index}")
        runs[other] = [f"--backend={backend}", f"--device={backend}={index}"]
    has_passed = all([_pytest(folder, path, arguments) for path, arguments in runs.items()])  # noqa: C419
    if has_passed:
        shutil.rmtree(folder)
    print("PASS: the self-test passes" if has_passed else f"FAIL: the self-test fails; its files are kept in {folder}")
    if written := [str(path) for path in runs if path.is_file()]:
        print(f"It wrote {counted(len(written), 'receipt')}: {', '.join(written)}")
        print("A receipt names devices and versions, but no host, user or folder, so it is safe to send.")
    return 0 if has_passed else 1


def _devices() -> Devices:
    found = {}
    for runner in installed().runners.values():
        for backend in runner.drivers:
            with contextlib.suppress(UnavailableError):
                found[runner.name, backend] = device_names(runner.name, backend)
    return found


def _write_project(folder: Path, devices: Devices) -> Devices:
    """Declare kernels for each runner that has a device, and return those devices."""
    (folder / "pyproject.toml").write_text("[tool.pytest.ini_options]\n")
    runners = installed().runners
    tested = {key for key in devices if is_built_in(key[0]) and runners[key[0]].keyword == "source"}
    if tested:
        fixtures = str(resources.files("kernelgate.fixtures"))
        shutil.copytree(fixtures, folder / "fixtures", ignore=shutil.ignore_patterns("__pycache__"))
    for name in _WITH_OWN_KERNELS:
        if backends := [backend for runner, backend in devices if runner == name]:
            text = f"from kernelgate.controls import _self_test\n\n_self_test.{name}({backends!r})\n"
            (folder / f"contract_{name}.py").write_text(text)
            tested |= {(name, backend) for backend in backends}
    return {key: names for key, names in devices.items() if key in tested}


def _further_kinds(devices: Devices) -> Iterator[tuple[str, int]]:
    """Yield the backend and the index of each device whose name is new. Oclgrind is a tool, and far too slow."""
    for (_, backend), names in devices.items():
        for index, name in enumerate(names):
            if index and name not in names[:index] and "Oclgrind" not in name:
                yield backend, index


def _pytest(folder: Path, receipt: Path, arguments: Sequence[str]) -> bool:
    print(f"\nself-test{': ' * bool(arguments)}{' '.join(arguments)}", flush=True)
    command = [sys.executable, "-m", "pytest", "--no-header", f"--kg-receipt={receipt.resolve()}", *arguments]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    status = subprocess.run(command, cwd=folder, env=environment, check=False).returncode
    # pytest also exits 0 after a listing, and for a shard with no kernel.
    return status == 0 and receipt.is_file() and read_receipt(receipt)[0].predicate.verdict is Verdict.PASS
