"""Tiny models and data for the tests that run a training framework."""

import copy
import json

import lightning
import tokenizers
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


def save_language_model(folder, dtype=torch.float32):
    """With a tokenizer, and a dataset of texts in `folder / "data"`. Nothing is downloaded."""
    words = {"<pad>": 0, "<eos>": 1} | {f"w{number}": number for number in range(2, 32)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
        folder / "model"
    )
    model, rows = language_model()
    model.to(dtype).save_pretrained(folder / "model")
    texts = [" ".join(f"w{token}" for token in row["input_ids"].tolist()) for row in rows]
    (folder / "data").mkdir()
    (folder / "data" / "train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return texts


# For Transformers' Trainer. None of the optimizer's settings is at its default.
TRAINING = {"learning_rate": 0.01, "weight_decay": 0.1, "lr_scheduler_type": "cosine", "warmup_steps": 2}
TRAINING |= {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-4, "max_grad_norm": 0.5}
TRAINING |= {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 2, "use_cpu": True}
TRAINING |= {"gradient_accumulation_steps": 2, "report_to": "none", "disable_tqdm": True}


def training_arguments(folder, **changes):
    return transformers.TrainingArguments(str(folder), **TRAINING | changes)


class Regression(lightning.LightningModule):
    """It keeps the weights with which it was last evaluated."""

    def __init__(self):
        super().__init__()
        self.network, self.evaluated = network(), None

    def training_step(self, batch):
        return self.network(batch.to(self.network[0].weight.dtype)).square().mean()

    def validation_step(self, batch):
        self.evaluated = copy.deepcopy(self.state_dict())

    test_step = predict_step = validation_step
