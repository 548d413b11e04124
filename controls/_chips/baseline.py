"""What the controls of the chips' rules share. A baseline's launches reach each limit, and each fault goes past one."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import kernelgate as kg
from kernelgate import references as ref
from kernelgate._declare.faults import CheckFeature, ChipFault, InjectedFault
from kernelgate.controls._shared import needing, only

#: A function's `[groups, threads, shared_bytes]`, or what launches it, given the function, the output and the device.
Launch = tuple[Any, Any, int] | Callable[[Any, Any, Any], None]
#: None leaves a function out.
Launches = Mapping[str, Launch | None]


class ChipBaseline:
    """Collects the faults of one baseline, and then declares it."""

    def __init__(self, **launches: Launch) -> None:
        self._launches = launches
        self._faults: list[InjectedFault] = []

    def plant(
        self,
        name: str,
        reason: str,
        rule: str | None,
        launches: Launches | None = None,
        options: tuple[str, ...] = (),
        **fields: Any,
    ) -> None:
        """Break one rule: by other launches or options or, where no compiler will, by a changed `usage` or `row`."""
        self._faults.append(
            replace(self._fault(name, reason, launches), options=options, chip=ChipFault(rule, **fields))
        )

    def plant_other_chip(self, name: str, chip: str) -> None:
        """Check the shipped image against a chip that it has no code for."""
        fault = ChipFault(row={"name": chip, "target": chip}, needs_prebuilt_image=True)
        self._faults.append(replace(self._fault(name, "no-code"), chip=fault))

    def plant_unlaunched(self, name: str, function: str) -> None:
        """Leave one of the image's functions out."""
        fault = self._fault(name, "unlaunched", {function: None})
        self._faults.append(needing(fault, [CheckFeature.UNLAUNCHED_IS_ERROR]))

    def declare(self, name: str, chip: str, **arguments: Any) -> None:
        shapes: dict[str, Any] = {"served": [{"rows": 1, "n": 1}], "dims": {"rows": only(1)}}
        declare = kg.kernel(
            ref.row_sum(dtype="f32"), name=name, chips=[chip], controls=self._faults, **shapes, **arguments
        )
        declare(partial(_launch, launches=self._launches))

    def _fault(self, name: str, reason: str, launches: Launches | None = None) -> InjectedFault:
        return kg.plant(name, 5, reason, launcher=partial(_launch, launches={**self._launches, **(launches or {})}))


def _launch(image: Any, device: Any, y: Any, launches: Launches) -> None:
    for function, launch in launches.items():
        if callable(launch):
            launch(image[function], y, device)
        elif launch is not None:
            image[function][launch](y)
