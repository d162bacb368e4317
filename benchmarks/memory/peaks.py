"""Memory beyond parameters and state: a step's scratch, gradients during backward, packing and Adafactor.

Sizes are peaks of the resident set, so they include what torch's allocator does not see. Linux only.
"""

from functools import partial

import torch

import adamite
from adamite.compat import transformers
from benchmarks.common.models import PACKED, SHAPES, Workload
from benchmarks.common.resident import fix_mmap_threshold, megabytes, peak
from benchmarks.common.timing import print_table


def scratch():
    workload, rows = Workload(SHAPES["gpt2"]), []
    workload.fresh_gradients()
    for path, arguments in {
        "fused": {"fused": True},
        "foreach": {"foreach": True},
        "single-tensor": {"foreach": False},
    }.items():
        rows.append([path])
        for library in (adamite, torch.optim):
            optimizer = library.AdamW(workload.params, **arguments)
            optimizer.step()
            rows[-1].append(megabytes(peak(optimizer.step)))
    weights = megabytes(sum(param.nbytes for param in workload.params))
    print_table([f"scratch, MB (weights: {weights})", "Adamite", "torch"], rows)


def gpt2():
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
    return torch.nn.Sequential(
        torch.nn.Embedding(50257, 768),
        torch.nn.TransformerEncoder(layer, 12),
        torch.nn.Linear(768, 50257, bias=False),
    )


def iteration_peaks(model, optimizer):
    """Ordinarily, and with `step_in_backward`. On 16 tokens, so that activations do not count."""

    def iteration():
        model(torch.arange(16)[None]).logsumexp(-1).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    iteration()
    ordinary = peak(iteration)
    handle = adamite.step_in_backward(optimizer)
    iteration()
    in_backward = peak(iteration)
    handle.remove()
    return ordinary, in_backward


def gradients():
    model, rows = gpt2(), []
    untied = model[2].weight
    for tying, head in (("tied", model[0].weight), ("untied", untied)):
        model[2].weight = head
        rows.append(
            [f"{tying} embedding", *map(megabytes, iteration_peaks(model, adamite.AdamW(model.parameters())))]
        )
    print_table(
        [f"gradients, MB (largest tensor: {megabytes(untied.nbytes)})", "ordinary", "step_in_backward"], rows
    )


def packed():
    rows = []
    for label, (dtype, options) in PACKED.items():
        model = gpt2().to(dtype)
        params = list(model.parameters())
        optimizer, count = adamite.AdamW(params, **options), sum(param.numel() for param in params)
        peaks = iteration_peaks(model, optimizer)
        held = sum(x.nbytes for param in params for x in (param, *optimizer.state[param].values()))

        for param in params:
            param.grad = torch.zeros_like(param)
        scratch_size = peak(optimizer.step)
        theirs, fresh = torch.optim.AdamW(params), adamite.AdamW(params, **options)
        theirs.step()
        load = peak(partial(fresh.load_state_dict, theirs.state_dict()))
        sizes = [*(held + size for size in peaks), load]
        rows.append([label, *(f"{size / count:.1f}" for size in sizes), megabytes(scratch_size)])
    print_table(["bytes a parameter", "training", "step_in_backward", "loading torch's", "scratch, MB"], rows)


def adafactor():
    """The largest gradient counts for much in so small a model, so there is a row without the embeddings."""
    model, rows = gpt2().bfloat16(), []
    for label, trained in (("GPT-2, untied", model), ("its blocks", model[1])):
        params = [*trained.parameters()]
        model.requires_grad_(False), trained.requires_grad_(True)
        optimizer = transformers.Adafactor(params, 1e-3, relative_step=False, scale_parameter=False)
        peaks, count = iteration_peaks(model, optimizer), sum(param.numel() for param in params)
        held = sum(x.nbytes for param in params for x in (param, *optimizer.state[param].values()))
        rows.append([label, *(f"{(held + size) / count:.2f}" for size in (0, *peaks))])
    print_table(
        ["bfloat16 Adafactor, bytes a parameter", "weights and state", "training", "step_in_backward"], rows
    )


if __name__ == "__main__":
    fix_mmap_threshold()
    for part in (scratch, gradients, packed, adafactor):
        part()
        print()
