"""Steps with Triton's real compiler and a stand-in for its driver, for `test_triton_build.py`."""

import json
import re
import subprocess
import sys
import tempfile
import warnings
from unittest.mock import Mock, patch

import torch
from helpers import ROOT, give_gradients, parameters
from internals import trial

import adamite

f64, f32, f16, bf16 = torch.float64, torch.float32, torch.float16, torch.bfloat16

# Each compiles another algorithm's clock program, and the norm of another dtype.
TARGETS = {
    "sm_80": (("cuda", 80, 32), adamite.AdamW, f64),
    "gfx942": (("hip", "gfx942", 64), adamite.RAdam, f32),
    "sm_90": (("cuda", 90, 32), adamite.NAdam, bf16),
}
KINDS = [
    (f32, {}),
    (f64, {}),
    (f32, {"amsgrad": True}),
    (bf16, {}),
    (f16, {}),
    (bf16, {"master_weights": True}),
    (f16, {"master_weights": True}),
    (bf16, {"stochastic_rounding": False}),
    (f32, {"amsgrad": True, "state_dtype": bf16}),
    (f32, {"state_dtype": "packed"}),
    (bf16, {"state_dtype": "packed", "master_weights": True}),
    (bf16, {"state_dtype": "packed", "stochastic_rounding": True}),
    (f32, {"ema_decay": 0.999}),
    (bf16, {"ema_decay": 0.999}),
    (bf16, {"ema_decay": 0.999, "master_weights": True}),
    (f32, {"track_norms": True}),
    (bf16, {"track_norms": True}),
]


def use_target(target):
    """Returns a list that gets the name of each kernel that is launched from now on."""
    import triton
    from internals import device_code
    from triton.backends.compiler import GPUTarget

    def launcher(source, metadata):
        def launch(*arguments):
            # The grid, the stream, the function and four of Triton's own come first.
            assert len(arguments) == 9 + len(source.signature)
            launched.append(metadata.name)

        return launch

    launched, driver = [], Mock(launcher_cls=launcher)
    driver.get_current_device.return_value, driver.get_current_target.return_value = (
        target,
        GPUTarget(*target),
    )
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 1 << 16}
    driver.utils.load_binary.return_value = 1, 1, 32, 0, 1024
    triton.runtime.driver.set_active(driver)
    for variants in (device_code.norm_launcher, device_code.clocks_launcher, device_code.update_launcher):
        variants.cache_clear()
    return launched


def three_steps(target, optimizer_class, dtype):
    import triton

    launched, compiled = use_target(target), []
    triton.knobs.compilation.listener = lambda metadata, **_: compiled.append(metadata["name"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # From Python 3.13 on, Triton 3.6 is warned about how it builds a syntax tree. Users do not see this.
        warnings.filterwarnings("ignore", "AnnAssign", DeprecationWarning, "triton")
        # Triton would compile again for a count of 1 or 16, if it were allowed to.
        for count in (1, 16, 3):
            params = parameters([(5,)] * count, dtype)
            give_gradients(params, 0)
            optimizer_class(params, backend="triton", fused=True, max_grad_norm=1.0).step()
    return {"launched": launched[:], "compiled": compiled[:], "warnings": [str(w.message) for w in caught]}


def registers(cubin):
    import triton

    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    return int(re.search(r"REG:(\d+)", usage)[1])


def update_of(dtype, options):
    from internals import device_code, triton_abi

    params = parameters([(5,)], dtype)
    give_gradients(params, 0)
    with patch.object(device_code, "update_launcher", wraps=device_code.update_launcher) as asked:
        adamite.Adam(params, backend="triton", **options).step()
    device, formats, body = asked.call_args.args
    variant = device_code.update_launcher(device, formats, body)
    ptx, cubin = (variant._compiled.asm[key] for key in ("ptx", "cubin"))

    written = sum(dtype.itemsize for dtype in formats.stored.values())
    per_thread = triton_abi.BLOCK // (32 * variant._compiled.metadata.num_warps)
    wide = [len(re.findall(rf"{kind}\.global\.(v4\.[bf]32|v2\.[bf]64)", ptx)) for kind in ("ld", "st")]
    needed = [size * per_thread // 16 for size in (written + formats.grad.itemsize, written)]
    approximate = sorted({*re.findall(r"\w+\.(?:approx|full)[.\w]*\.f32", ptx)})
    return str(formats), wide, needed, approximate, registers(cubin)


def wide_stores_with_64_threads_in_a_warp():
    from internals import device_code

    use_target(TARGETS["gfx942"][0])
    give_gradients(params := parameters([(5,)], bf16), 0)
    with patch.object(device_code, "update_launcher", wraps=device_code.update_launcher) as asked:
        adamite.Adam(params, backend="triton").step()
    return device_code.update_launcher(*asked.call_args.args)._compiled.asm["amdgcn"].count("_store_dwordx4")


def costs():
    sys.path.append(str(ROOT))
    from benchmarks.gpu.instructions import FORMATS, cost

    return {name: cost(90, *FORMATS[name]) for name in ("bfloat16", "packed, bfloat16 weights")}


def address_probe():
    from internals import device_code

    return device_code.store_own_address.warmup(torch.zeros(1, dtype=torch.int64), grid=(1,)).asm["ptx"]


if __name__ == "__main__":
    trial.absence = trial.failure = lambda *_: None  # Nothing is run, so no trial could pass.
    found = {name: three_steps(*arguments) for name, arguments in TARGETS.items()}
    found |= {"updates": [update_of(*kind) for kind in KINDS], "probe": address_probe()}
    found |= {"wavefront": wide_stores_with_64_threads_in_a_warp(), "costs": costs()}
    print(json.dumps(found))
