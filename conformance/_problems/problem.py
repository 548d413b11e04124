"""Make a problem's model and inputs, and declare a solution against them."""

import contextlib
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from kernelgate._check.declaration import declare
from kernelgate._declare.kernel import Kernel
from kernelgate._declare.site import Site
from kernelgate._problems import files
from kernelgate._problems.job import Job, Scaled
from kernelgate._project.settings import InputError
from kernelgate.references._errors import DeclarationError

SOLUTION_NAME = "ModelNew"
# A problem's inputs are random, so a part of a larger batch stands for the rest.
_MOST_EXAMPLE_ELEMENTS = 1 << 24
_NAMES = ("Model", "get_inputs", "get_init_inputs")


def load_problem(path: Path, scaled: Mapping[str, Scaled]) -> ModuleType:
    """Import a problem. Raise `InputError` if it lacks one of its three names."""
    module = files.load(path, "kernelgate_problem", scaled)
    if missing := [name for name in _NAMES if not callable(getattr(module, name, None))]:
        raise InputError(f"{path} has no {missing[0]}; a problem defines {', '.join(_NAMES)}")
    return module


class Problem:
    """A problem's reference and example inputs, which are the same in every process for one seed."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._reseed()
        self._module = load_problem(job.problem, job.scaled)
        self.reference = self.instance(self._module.Model)
        self._reseed()
        self._inputs = self.draw_inputs()

    def draw_inputs(self) -> list[Any]:
        inputs = None
        if self._job.has_own_sizes:
            # A GPU draws large inputs ten seconds sooner, but some problems work only with tensors on the host.
            with contextlib.suppress(RuntimeError, TypeError), torch.device(self._job.device):
                inputs = list(self._module.get_inputs())
        inputs = inputs or list(self._module.get_inputs())
        return list(tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._job.device), inputs))

    def instance(self, model_class: Callable[..., Any]) -> Any:
        """Make a model. Two that draw the same random constants get the same values."""
        self._reseed()
        model = model_class(*self._module.get_init_inputs())
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"{type(model).__name__} is not a torch.nn.Module")
        model.to(self._job.device)
        if self._job.is_eval:
            model.eval()
        return model

    def declare(self, solution: Callable[..., Any]) -> Kernel:
        """Return the declaration of a solution's forward pass."""
        file = self._job.problem.absolute()
        site = Site(file, 1, [file.parent], None, is_collected=False)
        with torch.no_grad():
            options = {**self._job.options, "name": SOLUTION_NAME}
            return declare(site, solution, self.reference, self._inputs, options, _MOST_EXAMPLE_ELEMENTS)

    def declare_against_itself(self) -> Kernel:
        """Declare a second `Model` as the solution. Raise `InputError` if the problem cannot be a reference."""
        with files.running_problem(self._job.problem):
            try:
                return self.declare(self.instance(type(self.reference)))
            except DeclarationError as error:
                raise InputError(f"{self._job.problem.name}: {reason_of(error)}") from None

    def _reseed(self) -> None:
        random.seed(self._job.seed)
        np.random.seed(self._job.seed % 2**32)
        torch.manual_seed(self._job.seed)


def reason_of(error: DeclarationError) -> str:
    """Return why a declaration was refused, without the name of a function that the user did not call."""
    return str(error).removeprefix(f"kg.check of {SOLUTION_NAME}: ")


def choose_device(named: str | None) -> str:
    """Return the device that is named, or else a GPU if there is one. Raise `InputError` if it is not there."""
    if named and not getattr(torch, named).is_available():
        raise InputError(f"PyTorch finds no {named} device")
    return named or next(name for name in ("cuda", "xpu", "cpu") if getattr(torch, name).is_available())
