"""The controls of collectives. Each fault is switched on by an argument of its baseline's launcher."""

from collections.abc import Callable
from functools import partial
from typing import Any

import kernelgate as kg
from kernelgate import references as ref
from kernelgate.controls._shared import faults_by_argument, only

_SIZE = 64
#: What a faulty collective holds on to from one call to the next.
_kept: dict[str, Any] = {}


def _declare(launcher: Callable[..., Any], op: Any, gate: int, faults: dict[str, str], **declaration: Any) -> None:
    """Declare a baseline collective, with a control for each fault and the reason that it must fail for."""
    kg.collective(
        op,
        name=f"baseline_of_{next(iter(faults))}",
        # Three ranks are the fewest at which slots and orders can differ.
        worlds=[3],
        served=[{"n": _SIZE}],
        dims={"n": only(_SIZE)},
        controls=faults_by_argument(launcher, gate, faults),
        **declaration,
    )(launcher)


def _gather(x: Any, rank: int, world: int, fault: str = "") -> Any:
    import torch
    import torch.distributed as dist

    shards = [torch.empty_like(x) for _ in range(world)]
    dist.all_gather(shards, x)
    if fault == "shards_in_wrong_slots":
        # The peers are counted on from this rank, and stored as if they came in rank order. Two ranks never notice.
        others = [shards[(rank + 1 + step) % world] for step in range(world - 1)]
        shards = [*others[:rank], x, *others[rank:]]
    if fault == "stale_slot":
        shards[-1], _kept["slot"] = _kept.get("slot", shards[-1]), shards[-1]
    return torch.stack(shards)


def _sum(x: Any, rank: int, world: int, uses: Any, fault: str = "") -> Any:
    uses("the library" if fault == "silent_fallback" else "gather")
    shards = _gather(x, rank, world)
    if fault == "sum_of_ranks_drops_nan":
        shards = shards.masked_fill(shards.isnan(), 0)
    if fault == "order_follows_rank":
        shards = shards.roll(-rank, 0)
    total, *rest = shards if fault == "sum_rounded_at_each_hop" else shards.float()
    if fault == "negative_zero_lost":
        total = total + 0.0
    if fault == "subnormals_flushed":
        total = total * (total.abs() >= 2.0**-126).logical_or(total == 0)
    for shard in rest:
        total = total + shard
    return total.to(x.dtype)


def _connect(refuse: bool, uses: Any, fault: str) -> None:
    """Vote on whether to gather or fall back. The vote is on gloo, so that an injected hang keeps no GPU busy."""
    import torch
    import torch.distributed as dist

    voters = dist.new_group(backend="gloo")
    if refuse and fault == "rank_returns_before_the_vote":
        _kept["voters"] = voters
        raise kg.Refused("this rank has no port")
    is_ready = torch.tensor([int(not refuse)])
    dist.all_reduce(is_ready, dist.ReduceOp.MIN, voters)
    falls_back = refuse if fault == "rank_falls_back_alone" else not is_ready.item()
    uses("the library" if falls_back else "gather")


_declare(_sum, ref.all_reduce(dtype="f32"), 1, {"sum_of_ranks_drops_nan": "nan-dropped"})
_declare(_gather, ref.all_gather(dtype="f32"), 2, {"stale_slot": "stale-state"})
_declare(_gather, ref.all_gather(dtype="f32"), 3, {"shards_in_wrong_slots": "wrong-slot"})
_declare(
    _sum,
    ref.all_reduce(dtype="f32"),
    3,
    {
        "order_follows_rank": "ranks-differ",
        "negative_zero_lost": "zero-sign",
        "subnormals_flushed": "payload-changed",
        "silent_fallback": "fallback",
    },
    transport="gather",
)
_declare(_sum, ref.all_reduce(dtype="bf16"), 4, {"sum_rounded_at_each_hop": "narrow-sum"})
kg.collective(
    ref.all_gather(dtype="f32"),
    name="baseline_of_the_vote",
    worlds=[3],
    served=[{"n": _SIZE}],
    dims={"n": only(_SIZE)},
    setup=partial(_connect, fault=""),
    transport="gather",
    controls=[
        kg.plant(fault, 2, reason, setup=partial(_connect, fault=fault))
        for fault, reason in (("rank_returns_before_the_vote", "hang"), ("rank_falls_back_alone", "split-decision"))
    ],
)(_gather)
