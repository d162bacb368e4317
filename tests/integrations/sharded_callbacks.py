"""One rank's part in a test of a callback under FSDP2. It is started by `adamite run torchrun`."""

import sys

import accelerate
import lightning
import torch
import transformers
from helpers import assert_identical
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from trainers import QUIET, Regression, batches, language_model, training_arguments

import adamite


def exports(model, optimizer):
    readers = {"ema": adamite.ema_state_dict, "float32": adamite.master_state_dict}
    return {
        name: {k: x.full_tensor() for k, x in read(model, optimizer).items()}
        for name, read in readers.items()
    }


def with_lightning():
    class Sharded(Regression):
        def configure_model(self):
            if not hasattr(self.network, "reshard"):
                fully_shard(self.network, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.1)

        def validation_step(self, batch):
            self.evaluated = self.network(torch.ones(5)).clone()

    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    callbacks = [adamite.integrations.lightning.EMACallback()]
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, callbacks=callbacks, max_epochs=2, **QUIET
    )
    trainer.fit(module := Sharded(), batches(), batches())
    trainer.save_checkpoint("saved")
    expected, plain = exports(module, trainer.optimizers), Regression()
    saved = torch.load("saved/meta.pt")
    assert_identical({name: saved[name] for name in expected}, expected)

    plain.load_state_dict(expected["ema"])
    in_fit = module.evaluated
    trainer.validate(module, batches(), ckpt_path="saved", verbose=False)
    assert_identical([in_fit, module.evaluated], [plain.network(torch.ones(5))] * 2)


def with_transformers():
    initialize = accelerate.state.AcceleratorState.__init__

    def allow_fsdp_on_the_cpu(state, *arguments, fsdp_plugin=None, **settings):
        initialize(state, *arguments, fsdp_plugin=fsdp_plugin, **settings)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = accelerate.PartialState().distributed_type = (
                accelerate.DistributedType.FSDP
            )

    class Witness(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            after[state.global_step] = exports(model, optimizer)

    accelerate.state.AcceleratorState.__init__ = allow_fsdp_on_the_cpu
    (model, rows), after = language_model(), {}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "step", "greater_is_better": False}
    sharded = {"fsdp": True, "fsdp_config": {"version": 2}}
    trainer = transformers.Trainer(
        model.bfloat16(),
        training_arguments("run", eval_strategy="steps", eval_steps=3, **best, **sharded),
        train_dataset=rows,
        eval_dataset=rows[:4],
        callbacks=[adamite.integrations.transformers.WeightsCallback(), Witness()],
        compute_metrics=lambda _: {"step": trainer.state.global_step},
    )
    trainer.train()
    assert_identical(exports(trainer.model, trainer.optimizer), after[3])
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert_identical(
        {name: load(f"run/checkpoint-6/adamite/{name}").state_dict() for name in after[6]}, after[6]
    )


if __name__ == "__main__":
    {"lightning": with_lightning, "transformers": with_transformers}[sys.argv[1]]()
    torch.distributed.barrier()
