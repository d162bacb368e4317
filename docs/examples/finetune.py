"""Fine-tune distilgpt2 on Python's help topics for a few steps, with Hugging Face's Trainer."""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import adamite

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
parser.add_argument("--steps", type=int, default=10)
args = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(args.model)
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer("\n".join(topics.values())[:100_000], verbose=False).input_ids)
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 64, 64)]


class AdamiteTrainer(Trainer):
    def create_optimizer(self, *args, **kwargs):
        if self.optimizer is None:
            self.optimizer = adamite.from_torch(super().create_optimizer(*args, **kwargs))
        return self.optimizer


with tempfile.TemporaryDirectory() as folder:
    trainer = AdamiteTrainer(
        model,
        TrainingArguments(
            folder, max_steps=args.steps, per_device_train_batch_size=2, save_strategy="no", report_to="none"
        ),
        train_dataset=rows[8:],
        eval_dataset=rows[:8],
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]

print(adamite.explain(trainer.optimizer))
print(f"validation loss: {before:.3f} before, {after:.3f} after")
