"""Every internal name that tests use, so that moving one changes a single line here.

A name is looked up each time it is imported. Some modules need Triton or llvmlite, which not every test may
load, and the mock GPU swaps `device_code` for another copy.
"""

import pkgutil

_PLACES = {
    "_torch": "adamite._torch",
    "checks": "adamite.engine.checks",
    "Examination": "adamite.engine.examine:Examination",
    "counters": "adamite.engine.counters",
    "guard": "adamite.engine.guard",
    "Plan": "adamite.engine.plan:Plan",
    "norms": "adamite.engine.norms",
    "shards": "adamite.engine.shards",
    "distribute_like": "adamite.engine.shards:distribute_like",
    "run": "adamite.engine.run",
    "launcher": "adamite.integrations.launcher",
    "patching": "adamite.integrations.patching",
    "sitecustomize": "adamite.integrations.startup.sitecustomize",
    "Batch": "adamite.kernels.batch:Batch",
    "Options": "adamite.kernels.batch:Options",
    "compiler": "adamite.kernels.cpu.compiler",
    "IS_X86": "adamite.kernels.cpu.compiler:IS_X86",
    "cpu_abi": "adamite.kernels.cpu.abi",
    "BLOCK": "adamite.kernels.cpu.abi:BLOCK",
    "loader": "adamite.kernels.cpu.loader",
    "inner_loops": "adamite.kernels.cpu.inner_loops",
    "threads": "adamite.kernels.cpu.threads",
    "devices": "adamite.kernels.devices",
    "newton_schulz": "adamite.maths.newton_schulz",
    "stacked": "adamite.kernels.stacked",
    "passes": "adamite.kernels.passes",
    "offload": "adamite.kernels.offload",
    "foreach": "adamite.kernels.foreach",
    "joined": "adamite.kernels.tensor_ops.joined",
    "load_store": "adamite.kernels.tensor_ops.load_store",
    "packed": "adamite.kernels.tensor_ops.packed",
    "stochastic": "adamite.kernels.tensor_ops.stochastic",
    "torch_fused": "adamite.kernels.torch_fused",
    "triton": "adamite.kernels.triton",
    "triton_abi": "adamite.kernels.triton.abi",
    "device_code": "adamite.kernels.triton.device_code",
    "Launcher": "adamite.kernels.triton.device_code:Launcher",
    "quotients": "adamite.kernels.triton.quotients",
    "trial": "adamite.kernels.triton.trial",
    "uploads": "adamite.kernels.triton.uploads",
    "Rule": "adamite.maths.rule:Rule",
    "rule_of": "adamite.maths.rule:rule_of",
    "coefficients": "adamite.maths.coefficients",
    "TENSOR_OPS": "adamite.maths.elementwise:TENSOR_OPS",
    "master_bits": "adamite.maths.formats.master_bits",
    "packing": "adamite.maths.formats.packing",
    "rounding": "adamite.maths.formats.rounding",
    "rule": "adamite.maths.rule",
    "StateOptions": "adamite.maths.formats.slots:StateOptions",
    "storage": "adamite.maths.formats.storage",
    "sweeps": "adamite.maths.tracing.sweeps",
    "graph": "adamite.maths.tracing.graph",
    "backward": "adamite.optimizers.backward",
    "SkipWatch": "adamite.optimizers.skip_warning:SkipWatch",
}


def __getattr__(name):
    if name not in _PLACES:
        raise AttributeError(name)
    return pkgutil.resolve_name(_PLACES[name])
