"""Compiles a loop for this processor with llvmlite. Compiling is quick, so nothing is cached on disk."""

import threading
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir

from adamite.kernels.cpu.words import INDEX, Word

binding.initialize_native_target()
binding.initialize_native_asmprinter()
binding.check_jit_execution()  # SELinux may forbid running new code.

TRIPLE, PROCESSOR = binding.get_process_triple(), binding.get_host_cpu_name()
IS_X86, IS_ARM = TRIPLE.startswith("x86_64"), TRIPLE.startswith(("aarch64", "arm64"))
# LLVM can reliably list a processor's features only on x86. Elsewhere it infers them from the name. An Arm
# core's name may imply SVE although the operating system or the vendor has disabled it, so we keep to NEON.
FEATURES = binding.get_host_cpu_features().flatten() if IS_X86 else "-sve" if IS_ARM else ""
CONVERTS_FLOAT16 = "+f16c" in FEATURES or IS_ARM

_lock = threading.Lock()
# An execution engine owns its loop's machine code, so each one is kept for good.
_engines: list[Any] = []


def compile_loop(emit: Callable[[Word, Word, Word], None]) -> int:
    """Compile a C function of three int64, whose body `emit` writes, and return its address."""
    module = ir.Module()
    module.triple = TRIPLE
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INDEX] * 3), "loop")
    builder = ir.IRBuilder(function.append_basic_block())
    emit(*[Word(builder, argument) for argument in function.args])
    builder.ret_void()

    with _lock:
        target = binding.Target.from_triple(TRIPLE)
        machine = target.create_target_machine(PROCESSOR, FEATURES, opt=2, jit=True)
        parsed = binding.parse_assembly(str(module))
        parsed.data_layout = str(machine.target_data)
        parsed.verify()
        # The loops are already vectorised, at the widths that `inner_loops` chooses.
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
        passes = binding.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(parsed, passes)
        _engines.append(engine := binding.create_mcjit_compiler(parsed, machine))
        engine.finalize_object()
        return int(engine.get_function_address("loop"))
