"""Steps of the compiled Triton programs, beside the CPU kernel's, for `test_triton_compiled.py`."""

import sys
import tempfile

import torch
from helpers import averages_of, draw
from internals import trial
from mock_gpu import driver
from torch.nn import Parameter

import adamite

f64, f32, f16, bf16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
# With `fused`, the counters are on the device and the clock program runs.
CASES = {
    "float32": ("AdamW", f32, {}),
    "clipping and skipping": ("AdamW", f32, {"fused": True, "max_grad_norm": 1.0, "skip_nonfinite": True}),
    "float64": ("Adam", f64, {"fused": True, "max_grad_norm": 1.0, "amsgrad": True}),
    "bfloat16": ("AdamW", bf16, {}),
    "bfloat16 to nearest": ("AdamW", bf16, {"stochastic_rounding": False}),
    "float16": ("AdamW", f16, {}),
    "bfloat16 moments": ("AdamW", f32, {"state_dtype": bf16, "amsgrad": True}),
    "bfloat16 master and average": ("RAdam", bf16, {"fused": True, "master_weights": True, "ema_decay": 0.9}),
    "float16 master": ("Adam", f16, {"master_weights": True, "max_grad_norm": 1.0}),
    "packed": ("AdamW", f32, {"state_dtype": "packed"}),
    "packed bfloat16": ("AdamW", bf16, {"state_dtype": "packed"}),
    "packed bfloat16 master": (
        "NAdam",
        bf16,
        {"fused": True, "state_dtype": "packed", "master_weights": True},
    ),
}
# Ragged and whole blocks, an empty tensor, and more tensors than one clock program takes.
SIZES = [1, 5, 1024, 5000, 0, 20 * 1024 + 3, *[7] * 70]
STEPS = 7


def trained(algorithm, dtype, options):
    # Every second tensor starts one element into its memory, so that it takes the loop for misaligned ones.
    params = [Parameter(draw(size + 1, dtype, i)[i % 2 :][:size]) for i, size in enumerate(SIZES)]
    optimizer = getattr(adamite, algorithm)(params, lr=0.05, weight_decay=0.1, **options)
    for step in range(STEPS):
        for index, param in enumerate(params):
            param.grad = draw(param.shape, dtype, 1000 * (step + 1) + index)
        if step == 3 and options.get("skip_nonfinite"):
            params[3].grad[9] = torch.inf
        optimizer.step()
    values = [*optimizer.master_parameters(), *(averages_of(optimizer) if "ema_decay" in options else ())]
    moments = [x for state in adamite.torch_state_dict(optimizer)["state"].values() for x in state.values()]
    # A weight without a master is compared in the dtype that it is rounded to.
    weights = values if options.get("master_weights") else [param.detach() for param in params]
    return {"values": [*weights, *moments, optimizer.skipped_steps], "norm": optimizer.grad_norm}


def record_requests(device_code):
    """Returns a list that gets each launch as Adamite asks for it."""
    requests, launch = [], device_code.Launcher.launch

    def recorded(variant, stream, blocks, *arguments):
        words = [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in arguments]
        requests.append((variant.function.__name__, (blocks, 1, 1), driver.STREAM, words))
        launch(variant, stream, blocks, *arguments)

    device_code.Launcher.launch = recorded
    return requests


def main(file):
    with tempfile.TemporaryDirectory() as folder:
        device = driver.install(folder)
        from internals import device_code

        trial.absence, device_code.current_stream = lambda _: None, lambda _: driver.STREAM
        requests = record_requests(device_code)
        results = {
            name: trained(kind, dtype, options | {"backend": "triton"})
            for name, (kind, dtype, options) in CASES.items()
        }
    torch.save(
        {"results": results, "requests": requests, "launches": list(map(tuple, device.launches))}, file
    )


if __name__ == "__main__":
    main(sys.argv[1])
