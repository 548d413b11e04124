"""`kg.collective`: declare that a launcher, run on every rank, computes a collective."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelgate._declare import arguments
from kernelgate._declare.consistency import check_consistency
from kernelgate._declare.faults import InjectedFault
from kernelgate._declare.kernel import Build, Kernel
from kernelgate._declare.options import Dim, Known, plain_name
from kernelgate._declare.site import Site
from kernelgate.references._errors import DeclarationError, require_known
from kernelgate.references._formula.op import Op
from kernelgate.references._ops.collectives import CollectiveOp
from kernelgate.runners._registry import DISTRIBUTED

_MOST_RANKS = 64


@dataclass(eq=False, repr=False, kw_only=True)
class Collective(Kernel):
    """A PyTorch kernel that runs in one process for each rank. It has a variant for each world size."""

    op: CollectiveOp
    transport: str | None = None

    @property
    def names_for_setup(self) -> tuple[str, ...]:
        return ("rank", "world", "uses", "refuse")

    @property
    def names_for_launcher(self) -> tuple[str, ...]:
        names = ("rank", "world", "uses")
        return (*names, "peer") if self.op.name == "exchange" else names


def collective(
    op: Op,
    *,
    worlds: Sequence[int] = (),
    served: Sequence[Mapping[str, int]] = (),
    dims: Mapping[str, Dim] | None = None,
    backends: Sequence[str] | None = None,
    covers: arguments.Paths = (),
    inplace: Mapping[str, str] | None = None,
    setup: Callable[..., Any] | None = None,
    transport: str | None = None,
    variants: Mapping[str, Sequence[Any]] | None = None,
    known: Sequence[Known] = (),
    controls: Sequence[InjectedFault] = (),
    name: str | None = None,
    **unknown: object,
) -> Callable[[Callable[..., Any]], Kernel]:
    """Declare that the decorated launcher, run on every rank, computes the collective `op`.

    `op` is `ref.all_reduce`, `ref.reduce_scatter`, `ref.all_gather` or `ref.exchange`. There is a test for each gate
    and number of ranks, such as `gather::gate3-cpu-world_4`.

    - `worlds` lists the numbers of ranks that it serves, each from 2 to 64.
    - `served` lists the production sizes. Smaller ones are tried too. To rule some out, give `dims`, or raise
      `kg.Refused` in the launcher on every rank.
    - `setup` is a function that runs on each new rank, once the process group exists. It may take `rank`, `world`,
      `op`, `uses`, `refuse`, `device` and variants.
    - `transport` names the transport that the collective must use. The launcher confirms it by calling `uses(name)`
      each time, or `setup` does so once for all calls. kernelgate takes your word for it.
    - `backends` is ["cpu"] or ["cuda"]. By default it runs on both.
    - `covers`, `inplace`, `variants`, `known`, `controls` and `name` work as in `kg.kernel`. A control replaces the
      `launcher` or the `setup`, and runs in the largest world. A known finding must show in every world.

    The launcher fills the tensor `y`, or returns it. It may take `x`, `y`, `n`, `rank`, `world`, `op`, `uses`,
    `scratch`, `device`, `setup` and variants. In an exchange it may also take `peer`. Ranks are paired anew for each
    call, and in an odd world one rank is its own peer.

    Each check starts new ranks, which import your file again. `RANK`, `WORLD_SIZE` and `LOCAL_RANK` are set by the time
    that `setup` runs. The ranks are killed after the check, so unlink a shared file as soon as all have opened it.
    """
    site = Site.of(sys._getframe(1))
    require_known("argument of kg.collective", unknown, collective.__kwdefaults__ or ())
    if not isinstance(op, CollectiveOp):
        raise DeclarationError(
            'kg.collective takes a collective op with its type, such as ref.all_reduce(dtype="bf16")'
        )

    def declare(launcher: Callable[..., Any]) -> Kernel:
        own_name = plain_name(name or getattr(launcher, "__name__", None))
        try:
            declared = Collective(
                name=own_name,
                op=op,
                launcher=launcher.launcher if isinstance(launcher, Kernel) else launcher,
                file=site.file,
                line=site.line,
                builds=dict.fromkeys(arguments.backends(backends, DISTRIBUTED.drivers), Build(DISTRIBUTED)),
                framework="torch",
                covers=arguments.covers(covers, site.folders),
                served=arguments.served(op, served),
                dims=arguments.dims(op, dims),
                inplace=arguments.mapping("inplace", inplace, op.outputs),
                variants={"world": _worlds(worlds), **_variants(variants)},
                setup=arguments.function("setup", setup),
                known=arguments.entries("known", known, Known),
                controls=arguments.entries("controls", controls, InjectedFault),
                transport=_transport(transport),
                chips=(),
            )
            check_consistency(declared)
        except DeclarationError as error:
            raise DeclarationError(f"collective {own_name}: {error}") from None
        site.register(declared)
        return declared

    return declare


def _worlds(given: object) -> list[int]:
    listed = list(given) if isinstance(given, list | tuple | range) else []
    if not listed or any(type(world) is not int or not 2 <= world <= _MOST_RANKS for world in listed):
        raise DeclarationError(
            f"worlds lists the numbers of ranks that it serves, each 2 to {_MOST_RANKS}, as in [2, 4]"
        )
    # The largest is first, since that is where a declaration's own controls run.
    return sorted(set(listed), reverse=True)


def _variants(given: object) -> dict[str, list[Any]]:
    variants = arguments.variants(given)
    if taken := [name for name in variants if name in ("rank", "world", "uses", "refuse", "peer")]:
        raise DeclarationError(f"the variant {taken[0]!r} has the name of something else")
    return variants


def _transport(given: object) -> str | None:
    if given is not None and not (isinstance(given, str) and given):
        raise DeclarationError(f'transport is the name that it passes to uses(), such as "roce", not {given!r}')
    return given
