"""The shapes of the parameter sets. Only shapes matter to an optimizer, so no model is built."""

import math

import torch


def gpt2_small():
    width = 768
    norm = [(width,), (width,)]
    linears = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = norm * 2 + [shape for weight in linears for shape in (weight, weight[:1])]
    return [(50257, width), (1024, width), *block * 12, *norm]


def resnet50():
    def convolution(out, into, size):
        return [(out, into, size, size), (out,), (out,)]

    shapes, into = convolution(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += convolution(4 * width, into, 1)
        for _ in range(blocks):
            shapes += (
                convolution(width, into, 1) + convolution(width, width, 3) + convolution(4 * width, width, 1)
            )
            into = 4 * width
    return [*shapes, (1000, into), (1000,)]


def llama_1b():
    width, shared_heads, hidden = 2048, 512, 8192
    attention = [(width, width), (shared_heads, width), (shared_heads, width), (width, width)]
    block = [*attention, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)]
    return [(128256, width), *block * 16, (width,)]


SHAPES = {
    "gpt2": gpt2_small(),
    "resnet50": resnet50(),
    "lora": [(8, 768)] * 448,
    "vectors": [(64,)] * 1000,
    "mlp": [(512, 64), (512,), (512, 512), (512,), (10, 512), (10,)],
}


def block(width):
    return [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]


# The matrices for Muon.
MATRICES = {
    "96 LoRA matrices": [(8, 768), (768, 8)] * 48,
    "64 experts of 128×64": [(128, 64)] * 64,
    "4 blocks of width 128": block(128) * 4,
    "2 blocks of width 384": block(384) * 2,
    "1 block of GPT-2": block(768),
}

# `label: (dtype, options)`
PACKED = {
    "float32, packed": (torch.float32, {"state_dtype": "packed"}),
    "bfloat16, packed, master_weights": (torch.bfloat16, {"state_dtype": "packed", "master_weights": True}),
    "bfloat16, packed": (torch.bfloat16, {"state_dtype": "packed"}),
}


def elements(shapes):
    return sum(map(math.prod, shapes))


def followed_by_ema(step, params):
    """`step`, and then the least that torch's `AveragedModel` does."""
    weights = [param.detach() for param in params]
    averages = [weight.clone() for weight in weights]

    def step_and_average():
        step()
        torch._foreach_lerp_(averages, weights, 0.001)

    return step_and_average


class Workload:
    """Parameters, and gradients that are new tensors on every step. Their memory comes round in turn."""

    def __init__(self, shapes, dtype=torch.float32, device="cpu", gradient_sets=2):
        def draw(scale):
            return [torch.randn(shape, device=device).mul_(scale).to(dtype) for shape in shapes]

        self.params = [torch.nn.Parameter(values) for values in draw(0.02)]
        self._gradients = [draw(1e-3) for _ in range(gradient_sets)]

    def fresh_gradients(self):
        self._gradients.reverse()
        for param, values in zip(self.params, self._gradients[0]):
            param.grad = values.detach()

    def contender(self, call):
        return self.fresh_gradients, call


class Lookups:
    """One embedding table, and a sparse gradient for other rows on every step."""

    def __init__(self, rows=1_000_000, width=64, lookups=16_384, device="cpu"):
        self.title = f"{rows:,}×{width}, {lookups:,} lookups"
        self.params = [torch.nn.Parameter(torch.randn(rows, width, device=device))]
        self._values = torch.randn(lookups, width, device=device)
        self._places = torch.randperm(rows, device=device)

    def fresh_gradients(self):
        (table,) = self.params
        # Zipf's law: a row's popularity falls as 1/rank. Popular rows lie anywhere in the table.
        ranks = len(table) ** torch.rand(len(self._values), dtype=torch.float64, device=table.device)
        listed = self._places[ranks.long() - 1]
        table.grad = torch.sparse_coo_tensor(
            listed[None], self._values.clone(), table.shape, check_invariants=False
        )
