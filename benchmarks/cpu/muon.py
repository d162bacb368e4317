"""Whole steps of Muon, beside torch's, timm's and Keller Jordan's.

step     each set of matrices, in float32 and bfloat16
around   the elementwise work alone, with ns_steps=0, and that of a rule of one's own that cannot be fused
shares   the part of all products that the busiest of N ranks computes under FSDP2
"""

import argparse
from functools import partial

import muon as keller_jordan
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

import adamite
from benchmarks.common.models import MATRICES, Workload, block
from benchmarks.common.packages import timms
from benchmarks.common.timing import medians, milliseconds, print_table

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def step(args):
    peers = {
        "torch": torch.optim.Muon,
        "timm": partial(timms("Muon"), nesterov=True),
        "Keller Jordan": keller_jordan.SingleDeviceMuon,
    }
    rows = []
    for label in args.only or MATRICES:
        for name, dtype in DTYPES.items():
            # Keller Jordan's class overwrites the gradients, so each has its own.
            workloads = {key: Workload(MATRICES[label], dtype) for key in ("Adamite", *peers)}
            kinds = {"Adamite": adamite.Muon} | peers
            contenders = {
                key: x.contender(kinds[key](x.params, lr=1e-3).step) for key, x in workloads.items()
            }
            own, *others = medians(contenders, args.seconds, args.rounds, warm_up=1).values()
            rows.append([label, name, milliseconds(own), *(f"{other / own:.2f}×" for other in others)])
    print_table(["", "weights", "ms", *peers], rows)


class Flipped(adamite.Optimizer):
    """Momentum, with an operator that cannot be fused."""

    @staticmethod
    def first_state(p, group):
        return {"momentum": torch.zeros_like(p)}

    @staticmethod
    def update_rule(p, g, state, group):
        return p.sub_(state["momentum"].lerp_(g, 0.05).flip(0), alpha=group["lr"])


def around(args):
    kinds = {"Muon": partial(adamite.Muon, ns_steps=0), "own rule": partial(Flipped, defaults={"lr": 1e-3})}
    rows = []
    for label, kind in kinds.items():
        for name, options in (("float32", {}), ("bfloat16", {}), ("bfloat16", {"ema_decay": 0.99})):
            workload = Workload(block(768) * 4, DTYPES[name])
            optimizers = (
                kind(workload.params, **options),
                kind(workload.params, **options, foreach=False),
                adamite.AdamW(workload.params, **options),
            )
            contenders = dict(enumerate(workload.contender(x.step) for x in optimizers))
            own, plain, adamw = medians(contenders, args.seconds).values()
            rows.append(
                [
                    label,
                    name,
                    ", ".join(options),
                    milliseconds(own),
                    f"{plain / own:.2f}×",
                    f"{adamw / own:.2f}×",
                ]
            )
    print_table(["", "weights", "option", "ms", "foreach=False", "Adamite's AdamW"], rows)


def products(shapes, rank=0, rank_count=1):
    """Count one rank's operations. Its collectives do nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=rank_count)
    mesh = init_device_mesh("cpu", (rank_count,))
    params = [distribute_tensor(torch.zeros(shape), mesh, [Shard(0)], src_data_rank=None) for shape in shapes]
    for param in params:
        param.grad = torch.zeros_like(param)
    with FlopCounterMode(display=False) as counter:
        adamite.Muon([{"params": params, "use_muon": True}]).step()
    dist.destroy_process_group()
    return counter.get_total_flops()


def shares(args):
    """Only the ratios of the sizes matter, so the models are an eighth as wide as the real ones."""
    attention = [(256, 256), (64, 256), (64, 256), (256, 256)]
    models = {
        "GPT-2": block(96) * 12,
        "Llama, 1B": [*attention, (1024, 256), (1024, 256), (256, 1024)] * 16,
    }
    counts, rows = (2, 3, 8, 16), []
    for label, shapes in models.items():
        alone = products(shapes)
        busiest = [max(products(shapes, rank, count) for rank in range(count)) for count in counts]
        rows.append([label, *(f"{most * count / alone:.2f}/N" for most, count in zip(busiest, counts))])
    print_table(["", *(f"N = {count}" for count in counts)], rows)


def main():
    parts = {part.__name__: part for part in (step, around, shares)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    parser.add_argument("--only", nargs="*", choices=MATRICES, help="rows of the first part")
    parser.add_argument("--seconds", type=float, default=3, help="time to spend on each row, at least")
    parser.add_argument("--rounds", type=int, default=3, help="the least number of rounds in the first part")
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args)
        print()


if __name__ == "__main__":
    main()
