"""AdamW on ResNet-50's shapes under FSDP2, with two gloo ranks of one thread each."""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import adamite
from benchmarks.common.models import SHAPES
from benchmarks.common.timing import medians, print_table, versus


class Weights(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.randn(shape) for shape in shapes)


def run(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    params = list(fully_shard(Weights(SHAPES["resnet50"]), mesh=init_device_mesh("cpu", (2,))).parameters())
    gradients = [[torch.ones_like(param) for param in params] for _ in range(2)]

    def fresh_gradients():
        gradients.reverse()
        for param, values in zip(params, gradients[0]):
            param.grad = values.detach()
        dist.barrier()

    optimizers = {
        "torch default": torch.optim.AdamW(params),
        "torch fused": torch.optim.AdamW(params, fused=True),
        "Adamite": adamite.AdamW(params),
    }
    # A fixed number of calls, so that the ranks meet at every barrier.
    contenders = {label: (fresh_gradients, optimizer.step) for label, optimizer in optimizers.items()}
    times = medians(contenders, budget=0, least_rounds=21, cold=True)
    if rank == 0:
        print_table(
            ["FSDP2, AdamW", "ms"], [[x, versus(time, times["torch default"])] for x, time in times.items()]
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, ((Path(folder) / "store").as_uri(),), nprocs=2)
