"""A rule's whole-tensor sums. They take passes that only read, one for each stage, before the update."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adamite.engine import shards
from adamite.engine.launch import Job
from adamite.kernels.batch import Shard, Verdict


def add_to_tables(jobs: Sequence[Job], verdict: Verdict) -> None:
    stage = 0
    while jobs := [job for job in jobs if stage < job[0].stages]:
        found = [kernel.sums(part, table, stage, verdict) for kernel, part, table, _ in jobs]
        complete_across_ranks([(x.positions, x.shards, own) for (_, x, _, _), own in zip(jobs, found)])
        for (_, _, table, _), sums in zip(jobs, found):
            table.add_sums(stage, sums)
        stage += 1


def complete_across_ranks(found: Sequence[tuple[Sequence[int], Sequence[Shard], Tensor]]) -> None:
    """Given some parameters' positions, shards and rows of sums, add those of the other ranks in place.

    Each mesh takes one collective call. Ranks may route a parameter differently, so they go by position.
    """
    listed = [
        (position, shard.spread, sums[index])
        for positions, places, sums in found
        for index, (position, shard) in enumerate(zip(positions, places))
        if shard.spread
    ]
    by_spread: dict[Any, list[Tensor]] = defaultdict(list)
    for _, spread, own in sorted(listed, key=lambda x: x[0]):
        by_spread[spread].append(own)
    for spread, parts in by_spread.items():
        total = shards.across(
            spread, torch.cat([x.to(parts[0]) for x in parts]), lambda each: sum(each[1:], each[0])
        )
        for own, whole in zip(parts, total.split([len(x) for x in parts])):
            own.copy_(whole)
