"""A small transformer that predicts the next word of Python's standard library.

Most of its vocabulary is rare, so most rows of its embedding go many steps without a gradient.
"""

import re
import sysconfig
from collections import Counter
from pathlib import Path

import torch
from torch import nn

VOCABULARY, CONTEXT, BATCH, WIDTH = 4096, 32, 16, 128
# Words are numbered by frequency. Those from here on each turn up in fewer than one batch in twenty.
FIRST_RARE_WORD = 1024
UNKNOWN = 0


def load_rows():
    """Training and validation rows, each a context and the word that follows it."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = re.findall(r"\w+|\S", "\n".join(file.read_text("utf-8") for file in files))
    common = Counter(words).most_common(VOCABULARY - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, UNKNOWN + 1)}
    text = torch.tensor([numbers.get(word, UNKNOWN) for word in words])
    rows = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    is_held_out = torch.arange(len(rows)) % 16 == 0
    return rows[~is_held_out], rows[is_held_out]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        for embedding in (self.words, self.places):
            nn.init.normal_(embedding.weight, std=0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, rows):
        """The loss at each word of `rows` but the first."""
        x = self.words(rows[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, dtype=x.dtype)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        logits = self.head(x).float().flatten(0, 1)
        return nn.functional.cross_entropy(logits, rows[:, 1:].flatten(), reduction="none")


def train(model, optimizer, steps, training, validation):
    """The validation loss on all words and on the rare ones, after a warm-up and a linear decay."""
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min((t + 1) / 50, 1) * (1 - t / steps))
    for _ in range(steps):
        model(training[torch.randint(len(training), (BATCH,))]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    with torch.no_grad():
        losses = torch.cat([model(rows) for rows in validation.split(128)])
    return losses.mean().item(), losses[validation[:, 1:].flatten() >= FIRST_RARE_WORD].mean().item()
