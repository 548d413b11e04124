"""PyTorch's own collectives, and an all-reduce of ours that votes on its transport."""

import torch
import torch.distributed as dist

import kernelgate as kg
from kernelgate import references as ref

WORLDS = [2, 3, 4]
SERVED = [{"n": 5120}]


# gloo and NCCL round a 16-bit sum at each hop.
@kg.collective(ref.all_reduce(dtype="bf16", accum="bf16"), worlds=WORLDS, served=SERVED, inplace={"y": "x"})
def library_all_reduce(x):
    dist.all_reduce(x)


@kg.collective(ref.all_gather(dtype="f16"), worlds=WORLDS, served=SERVED)
def library_all_gather(x, y):
    dist.all_gather(list(y), x)


@kg.collective(ref.reduce_scatter(dtype="f32"), worlds=WORLDS, served=SERVED)
def library_reduce_scatter(x, y):
    dist.reduce_scatter(y, list(x))


@kg.collective(ref.exchange(dtype="i32"), worlds=WORLDS, served=SERVED)
def send_and_receive(x, y, rank, peer):
    if peer == rank:
        y.copy_(x)
        return
    for request in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, y, peer)]):
        request.wait()


def connect(device, refuse, uses):
    """A rank that cannot open its port still votes, or the others would wait for ever."""
    is_ready = torch.tensor([int(not refuse)], device=device)
    dist.all_reduce(is_ready, dist.ReduceOp.MIN)
    uses("gather" if is_ready.item() else "library")
    return bool(is_ready.item())


@kg.collective(ref.all_reduce(dtype="bf16"), worlds=WORLDS, served=SERVED, setup=connect, transport="gather")
def one_shot_all_reduce(x, y, world, setup):
    if setup:
        shards = [torch.empty_like(x) for _ in range(world)]
        dist.all_gather(shards, x)
        total = sum((shard.float() for shard in shards[1:]), start=shards[0].float())
    else:
        total = x.float()
        dist.all_reduce(total)
    y.copy_(total)
