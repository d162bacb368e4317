"""A whole fine-tune that needs no download: GPT-2 small's layers, on the bytes of Python's help topics.

torch's AdamW first trains the model on one half of the text. Each contender then goes on with the other half.
"""

import copy
import functools
import time
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.gpu.cases import CONTENDERS, FINE_TUNES


class Size(NamedTuple):
    width: int = 768
    layers: int = 12
    length: int = 512
    batch: int = 8
    steps: int = 60


TINY = Size(width=2, layers=0, length=2, batch=1, steps=2)


class Model(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, size.width), nn.Embedding(size.length, size.width)
        shape = size.width, size.width // 64, 4 * size.width
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(*shape, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(size.layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, 256))

    def forward(self, rows):
        """The loss of predicting each next byte."""
        with torch.autocast(rows.device.type, torch.bfloat16):
            x = self.bytes(rows[:, :-1]) + self.places.weight
            mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device, x.dtype)
            for block in self.blocks:
                x = block(x, mask, is_causal=True)
            return nn.functional.cross_entropy(self.head(x).flatten(0, 1), rows[:, 1:].flatten())


def train(model, step, rows, size):
    """Returns the tokens a second, without the first step."""
    order = torch.randint(len(rows), (size.steps, size.batch), generator=torch.Generator().manual_seed(0))
    for number, chosen in enumerate(order.to(rows.device)):
        if number == 1:
            torch.cuda.synchronize()
            start = time.perf_counter()
        model(rows[chosen]).backward()
        step()
        model.zero_grad()
    torch.cuda.synchronize()
    return (size.steps - 1) * size.batch * size.length / (time.perf_counter() - start)


@functools.cache
def pretrained(device, size):
    """The model on the host, the rows to fine-tune on, and those that are held out."""
    text = torch.tensor(list("\n".join(topics.values()).encode()), device=device)
    first, second = (half.unfold(0, size.length + 1, size.length) for half in text.chunk(2))
    model = Model(size).to(device)
    train(model, torch.optim.AdamW(model.parameters(), lr=3e-4).step, first, size)
    return model.cpu(), second[: -size.batch], second[-size.batch :]


def fine_tune(label, device, size):
    (name, dtype), (original, rows, held_out) = FINE_TUNES[label], pretrained(device, size)
    torch.cuda.reset_peak_memory_stats()
    model = copy.deepcopy(original).to(device, dtype)
    speed = train(model, CONTENDERS[name].build([*model.parameters()], lr=5e-5), rows, size)
    with torch.no_grad():
        return {"speed": speed, "memory": torch.cuda.max_memory_allocated(), "loss": model(held_out).item()}
