"""`adamite run`: start a command so that every Python process in it is patched when it imports torch.

The launcher becomes the command, by `exec`. So there is nothing in between to pass signals or a status on.
"""

import argparse
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from adamite.integrations import affinity, patching, watcher

_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
# For each of Adamite's own options: the arguments of its flag.
FLAGS: dict[str, dict[str, Any]] = {
    "state_dtype": {
        "choices": ["packed", "bfloat16", "float32"],
        "help": "how the two moments are stored; packed takes 2 bytes a parameter where float32 takes 8",
    },
    "master_weights": _SWITCH | {"help": "train 16-bit weights in float32, with the extra bits in the state"},
    "stochastic_rounding": _SWITCH
    | {"help": "round 16-bit weights and moments without bias, so that small updates add up; on by default"},
    "offload_state": _SWITCH | {"help": "keep the state of CUDA parameters in pinned host memory"},
    "sparse": {
        "choices": ["lazy", "rowwise"],
        "help": "accept sparse gradients and update only their rows; rowwise has one second moment a row",
    },
    "ema_decay": {"type": float, "metavar": "DECAY", "help": "keep a moving average of the weights"},
    "max_grad_norm": {"type": float, "metavar": "NORM", "help": "clip the norm of all gradients in the step"},
    "skip_nonfinite": _SWITCH | {"help": "skip a step in which a gradient holds NaN or infinity"},
    "track_norms": _SWITCH | {"help": "measure each parameter in the step, for adamite.statistics"},
    "cautious_weight_decay": _SWITCH | {"help": "decay only weights that the update moves towards zero"},
    "corrected_weight_decay": _SWITCH | {"help": "let the decay follow the square of the schedule (AdamC)"},
    "caution": _SWITCH | {"help": "update only where the momentum agrees with the gradient"},
    "clipping_threshold": {
        "type": float,
        "metavar": "RMS",
        "help": "clip each tensor's update (StableAdamW)",
    },
    "backend": {"choices": ["triton"], "help": "raise if the GPU kernel cannot be used"},
}
_NOTICE = (
    "adamite: nothing was replaced, because the command built none of torch.optim's Adam, AdamW, NAdam, "
    "RAdam, SparseAdam or Muon in a way that Adamite can replace. Check which optimizer its settings choose, "
    "and that it keeps PYTHONPATH\n"
)


def main() -> NoReturn:
    parser = argparse.ArgumentParser("adamite", description="The Adam family for PyTorch.")
    run = parser.add_subparsers(dest="verb", required=True).add_parser(
        "run",
        help="run a command with Adamite's optimizers in place of torch's",
        usage="adamite run [options] COMMAND ...",
        description="Run a command so that torch.optim's Adam, AdamW, NAdam, RAdam, SparseAdam and Muon "
        "build Adamite's, in every Python process that it starts. The options hold for all but SparseAdam.",
        epilog="example: adamite run --state-dtype packed torchrun --nproc-per-node 2 train.py",
        allow_abbrev=False,
    )
    for key, flag in FLAGS.items():
        run.add_argument(f"--{key.replace('_', '-')}", **flag)
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="with its own arguments")
    given = vars(parser.parse_args())

    command = given["command"]
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        run.error("name a command to run, as in: adamite run python train.py")
    options = patching.launched_options() | {key: given[key] for key in FLAGS if given[key] is not None}
    try:
        patching.checked(options)
    except (ValueError, RuntimeError) as error:
        run.error(str(error))
    if shutil.which(command[0]) is None:
        exists = os.path.exists(command[0]) and os.path.dirname(command[0])
        hint = f"; try: adamite run python {command[0]}" if command[0].endswith(".py") else ""
        problem = "not executable" if exists else "command not found"
        run.exit(126 if exists else 127, f"adamite run: {command[0]}: {problem}{hint}\n")
    _become(command, options)


def _become(command: list[str], options: dict[str, Any]) -> NoReturn:
    # The first process to replace an optimizer deletes this file. If it is there at the end, it is shown.
    with tempfile.NamedTemporaryFile("w", prefix="adamite-run-", delete=False) as notice:
        notice.write(_NOTICE)
    _prepend("PYTHONPATH", str(Path(__file__).with_name("startup")))
    _prepend(patching.NOTICES_VARIABLE, notice.name)
    os.environ |= {patching.OPTIONS_VARIABLE: json.dumps(options), "ADAMITE_RUN_PID": str(os.getpid())}

    if sys.platform == "win32":  # It has no real `exec`, and sends Ctrl-C to every process of the console.
        signal.signal(signal.SIGINT, lambda *_: None)
        status = subprocess.call([shutil.which(command[0]), *command[1:]])
        watcher.show(notice.name)
        sys.exit(status)

    affinity.restore()
    watcher.start(notice.name)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # A shell runs a script that names no interpreter.
            os.execvp("sh", ["sh", shutil.which(command[0]) or command[0], *command[1:]])
        os.unlink(notice.name)
        print(f"adamite run: {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(126)


def _prepend(variable: str, path: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [path, os.environ.get(variable)]))
