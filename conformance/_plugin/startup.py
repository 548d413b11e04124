"""Check our options before anything runs, so that a mistake in one does not cost a whole run."""

from typing import TYPE_CHECKING

import pytest

from kernelgate._plugin import options
from kernelgate._project.settings import InputError
from kernelgate.receipts._format.files import can_write
from kernelgate.receipts._format.privacy import printable
from kernelgate.receipts._render.escaping import for_log
from kernelgate.runners._registry import BACKENDS

if TYPE_CHECKING:
    from kernelgate._provenance.changes import ChangedFiles


def check_options(config: pytest.Config) -> None:
    """Raise `UsageError` for an unknown backend, or a receipt that cannot be written."""
    if not set(backends := options.named_backends(config)) <= set(BACKENDS):
        # This imports NumPy, which the workers' start should not wait for.
        from kernelgate.references._errors import DeclarationError, require_known

        try:
            require_known("backend", backends, BACKENDS)
        except DeclarationError as error:
            raise pytest.UsageError(str(error)) from None
    if (named := config.getoption("kg_receipt")) is not None and not can_write(config.invocation_params.dir / named):
        raise pytest.UsageError(f"--receipt={named} is not a file that can be written")


def find_changes(config: pytest.Config) -> "ChangedFiles | None":
    """Find the files that `--kg-changed` is about. A replay ignores that option, which addopts may hold."""
    if (revision := config.getoption("kg_changed")) is None or config.getoption("kg_replay_plan"):
        return None
    from kernelgate._provenance.changes import changes_since

    try:
        return changes_since(revision, config.rootpath.resolve())
    except InputError as error:
        raise pytest.UsageError(for_log(printable(f"--kg-changed={error}"))) from None
