"""Tiny models and data for the tests that run a training framework."""

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

# For Lightning's Trainer.
QUIET = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))


def batches():
    return DataLoader(torch.randn(16, 5, generator=torch.Generator().manual_seed(0)), batch_size=4)


def language_model():
    """With its dataset."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config)
    return model, [{"input_ids": row, "labels": row} for row in torch.randint(32, (24, 8))]
