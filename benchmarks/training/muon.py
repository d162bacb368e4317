"""Whether `Muon(muon_groups(model))` trains as well as other Muons do on the same split.

experts       a small Mixtral predicts the bytes of Python's help topics, beside Keller Jordan's Muon
convolutions  a small ResNet reads distorted, noisy characters, beside timm's Muon

Each peer is the one that sees those weights as Adamite does. All get the same settings.
"""

import argparse
import statistics
import string
from functools import cache, partial
from pydoc_data.topics import topics

import muon as keller_jordan
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont
from torch import nn
from tqdm import tqdm

import adamite
from benchmarks.common.examples import float32_matmul
from benchmarks.common.packages import timms
from benchmarks.common.timing import print_table

ADAMW = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
CHARACTERS = string.ascii_letters + string.digits


class Experts:
    def __init__(self):
        text = torch.tensor([*"\n".join(topics.values()).encode()])
        rows = text.unfold(0, 48, 48)
        is_held_out = torch.arange(len(rows)) % 16 == 0
        self.training, self.validation = rows[~is_held_out], rows[is_held_out]

    def model(self):
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_local_experts": 4}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=256, **sizes, **heads))

    def batch(self):
        return self.training[torch.randint(len(self.training), (16,))]

    def loss(self, model, rows):
        return model(rows, labels=rows).loss

    def peer(self, model, lr):
        hidden, rest = (group["params"] for group in adamite.muon_groups(model))
        groups = {"params": hidden, "lr": lr, "weight_decay": 0.1}, {"params": rest, **ADAMW}
        kind = keller_jordan.SingleDeviceMuonWithAuxAdam
        return [kind([group | {"use_muon": uses_muon} for group, uses_muon in zip(groups, (True, False))])]


class Residual(nn.Sequential):
    def __init__(self, width):
        super().__init__(*convolution(width, width), *convolution(width, width))

    def forward(self, x):
        return x + super().forward(x)


def convolution(inputs, outputs, stride=1):
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.GroupNorm(4, outputs), nn.ReLU()


@cache
def glyph(character):
    image = Image.new("F", (16, 16))
    ImageDraw.Draw(image).text((8, 8), character, 1.0, ImageFont.load_default(13), "mm")
    return torch.frombuffer(bytearray(image.tobytes()), dtype=torch.float32).view(1, 16, 16)


class Convolutions:
    def __init__(self):
        torch.manual_seed(0)
        self.validation = self.batch(4096)

    def model(self):
        layers = (
            *convolution(1, 16),
            *convolution(16, 32, 2),
            Residual(32),
            *convolution(32, 64, 2),
            Residual(64),
        )
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(CHARACTERS)))

    def batch(self, size=32):
        labels = torch.randint(len(CHARACTERS), (size,))
        images = torch.stack([glyph(CHARACTERS[label]) for label in labels])
        grid = nn.functional.affine_grid(
            torch.eye(2, 3) + 0.15 * torch.randn(size, 2, 3), images.shape, False
        )
        distorted = nn.functional.grid_sample(images, grid, align_corners=False)
        return distorted + 0.15 * torch.randn_like(distorted), labels

    def loss(self, model, batch):
        images, labels = batch
        return nn.functional.cross_entropy(model(images), labels)

    def peer(self, model, lr):
        hidden, rest = (group["params"] for group in adamite.muon_groups(model))
        as_in_torch = {"nesterov": True, "ns_coefficients": "original", "adjust_lr_fn": "original"}
        muon = timms("Muon")(hidden, lr, weight_decay=0.1, **as_in_torch)
        return [muon, torch.optim.AdamW(rest, **ADAMW)]


def ours(model, lr):
    return [adamite.Muon(adamite.muon_groups(model), lr)]


def final_loss(task, build, steps, seed):
    torch.manual_seed(seed)
    model = task.model()
    optimizers = build(model)
    schedulers = [torch.optim.lr_scheduler.LinearLR(x, 1.0, 0.0, steps) for x in optimizers]
    for _ in range(steps):
        task.loss(model, task.batch()).backward()
        for stepper in (*optimizers, *schedulers):
            stepper.step()
        model.zero_grad()
    with torch.no_grad():
        return task.loss(model, task.validation).item()


def main():
    tasks = {"experts": Experts, "convolutions": Convolutions}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(tasks), help=f"any of {', '.join(tasks)}")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--float32-matmul", action="store_true", help="for a processor without bfloat16 arithmetic"
    )
    args = parser.parse_args()
    if args.float32_matmul:
        float32_matmul.switch_on()
    rows = []
    for name in args.parts:
        task = tasks[name]()
        for lr in (1e-3, 0.02):
            rows.append([name, lr])
            for build in (task.peer, ours):
                run = partial(final_loss, task, partial(build, lr=lr), args.steps)
                losses = [*map(run, tqdm(range(args.seeds), name))]
                rows[-1].append(f"{statistics.mean(losses):.3f} ± {(max(losses) - min(losses)) / 2:.3f}")
    print_table(["final loss", "Muon's lr", "the peer", "Adamite"], rows)


if __name__ == "__main__":
    main()
