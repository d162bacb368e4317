"""Count the machine instructions of AdamW's update on NVIDIA's GPUs. This needs Triton, but no GPU.

    python -m benchmarks.gpu.instructions

The count is of one thread's way from the kernel's entry to its exit, divided by the thread's elements. It is
for a full, aligned block in which no value is a rare case. An instruction whose predicate is false counts
too, because it takes an issue slot all the same.
"""

import re
import subprocess
import tempfile
from collections import deque
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import adamite
from adamite.kernels.triton import abi, device_code, trial
from benchmarks.common.timing import table

ARCHITECTURES = 90, 100
FORMATS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, {}),
    "float16": (torch.float16, {}),
    "bfloat16 with `master_weights`": (torch.bfloat16, {"master_weights": True}),
    "packed, float32 weights": (torch.float32, {"state_dtype": "packed"}),
    "packed, bfloat16 weights": (torch.bfloat16, {"state_dtype": "packed"}),
}
ELEMENTS_PER_THREAD = abi.BLOCK // abi.THREADS

_INSTRUCTION = re.compile(r"(?P<guard>@\S+ )?(?P<opcode>\S+?)(?: (?P<operands>.*?))? ?;")


class Cost(NamedTuple):
    instructions: float
    registers: int
    # The bytes of local memory that a thread needs, which is where registers are spilled to.
    spilled: int


def common_path(listing: list[str], stored_bytes: int) -> list[str]:
    """Return the instructions of the shortest way to an exit that stores this many bytes with wide stores.

    The other ways are for a skipped step, for a ragged or misaligned block, and for rare values. They store
    nothing, store elements singly, call a subroutine, or are longer. `listing` has instructions and labels.
    """
    labels = {line.removesuffix(":"): index for index, line in enumerate(listing) if line.endswith(":")}
    # Each way has its next line, the bytes that it has stored, and its instructions so far.
    ways: deque[tuple[int, int, list[str]]] = deque([(0, 0, [])])
    visited = set()
    while ways:
        index, stored, path = ways.popleft()
        while index < len(listing) and listing[index].endswith(":"):
            index += 1
        if index == len(listing) or stored > stored_bytes or (index, stored) in visited:
            continue
        visited.add((index, stored))
        if not (match := _INSTRUCTION.fullmatch(listing[index])):
            raise RuntimeError(f"Cannot read the instruction {listing[index]!r}.")
        (name, *modifiers), operands = match["opcode"].split("."), match["operands"] or ""
        path = [*path, listing[index]]
        if name in ("BRX", "BRXU", "JMP", "JMX", "JMXU"):
            raise RuntimeError(f"Cannot follow the jump {listing[index]!r}.")
        if name == "EXIT" and stored == stored_bytes:
            return path
        if name == "BRA":
            ways.append((labels[operands.rpartition("`(")[2].removesuffix(")")], stored, path))
        if name == "STG":
            if modifiers[-1] not in ("128", "256"):
                continue
            stored += int(modifiers[-1]) // 8
        # A branch may also have its condition as its first operand.
        if name not in ("BRA", "CALL", "EXIT", "RET") or match["guard"] or re.match(r"!?U?P\d", operands):
            ways.append((index + 1, stored, path))
    raise RuntimeError(
        f"The kernel has no way to its exit that stores {stored_bytes} bytes with wide stores."
    )


def compiled_update(architecture: int, dtype: torch.dtype, options: dict[str, Any]) -> tuple[bytes, int]:
    """Return the cubin of AdamW's update, and the bytes that it stores for each element.

    It comes from a real step, with a driver that launches nothing.
    """
    if device_code.INTERPRETED:
        raise RuntimeError("Triton compiles nothing while TRITON_INTERPRET is set.")
    driver = mock.Mock()
    # Triton keeps compiled code by device, so each architecture has to be a device of its own.
    driver.get_current_device.return_value = architecture
    driver.get_current_target.return_value = GPUTarget("cuda", architecture, 32)
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 1 << 16}
    driver.utils.load_binary.return_value = 1, 1, 32, 0, 1024
    triton.runtime.driver.set_active(driver)
    device_code.update_launcher.cache_clear()

    param = torch.ones(abi.BLOCK, dtype=dtype, requires_grad=True)
    param.grad = torch.ones_like(param)
    with (
        mock.patch.object(trial, "absence", return_value=None),
        mock.patch.object(trial, "failure", return_value=None),
        mock.patch.object(device_code, "update_launcher", wraps=device_code.update_launcher) as asked,
    ):
        adamite.AdamW([param], backend="triton", **options).step()
    device, formats, body = asked.call_args.args
    cubin = device_code.update_launcher(device, formats, body)._compiled.asm["cubin"]
    return cubin, sum(stored.itemsize for stored in formats.stored.values())


def cost(architecture: int, dtype: torch.dtype, options: dict[str, Any]) -> Cost:
    cubin, stored_bytes = compiled_update(architecture, dtype, options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        code, usage = (
            subprocess.check_output([tool.path, flag, file.name], stderr=subprocess.STDOUT, text=True)
            for tool, flag in (
                (triton.knobs.nvidia.nvdisasm, "--print-code"),
                (triton.knobs.nvidia.cuobjdump, "--dump-resource-usage"),
            )
        )
    lines = re.findall(r"^\s+/\*[0-9a-f]{4,}\*/(.*;)|^(\.L_\w+:)", code, re.MULTILINE)
    listing = [label or " ".join(instruction.split()) for instruction, label in lines]
    path = common_path(listing, stored_bytes * ELEMENTS_PER_THREAD)
    used = {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", usage)}
    return Cost(len(path) / ELEMENTS_PER_THREAD, used["REG"], used["STACK"] + used["LOCAL"])


def main() -> None:
    rows = []
    for name, (dtype, options) in FORMATS.items():
        instructions, registers, spilled = zip(*(cost(x, dtype, options) for x in ARCHITECTURES))
        rows.append([name, *(f"{count:.1f}" for count in instructions), *registers, *spilled])
    titles = "Instructions an element", "Registers", "Bytes spilled"
    print(f"Triton {triton.__version__}\n")
    print(table(["AdamW", *(f"{title}, sm_{x}" for title in titles for x in ARCHITECTURES)], rows))


if __name__ == "__main__":
    main()
