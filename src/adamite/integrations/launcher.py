"""`adamite run`: start a command so that every Python process in it is patched when it imports torch.

The launcher puts `startup/sitecustomize.py` on PYTHONPATH and replaces itself with the command by `exec`. So
there is no parent process that would have to pass on signals or the exit status.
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

from adamite.integrations import affinity, given_options, patching, watcher
from adamite.integrations.report import NOTICE_VARIABLE
from adamite.optimizers.arguments import OPTIONS, Option


def _flag_arguments(option: Option) -> dict[str, Any]:
    """Return the arguments of `add_argument` for an option's flag."""
    if option.choices:
        return {"choices": option.choices, "help": option.help}
    if option.metavar:
        return {"type": float, "metavar": option.metavar, "help": option.help}
    return {"action": argparse.BooleanOptionalAction, "help": option.help}


FLAGS = {key: _flag_arguments(OPTIONS[key]) for key in given_options.KEYS}
_NOTICE = (
    "adamite: nothing was replaced, because the command built no optimizer that Adamite can replace. "
    "Check which optimizer its settings choose, and that it keeps PYTHONPATH\n"
)


def main() -> NoReturn:
    """Parse and check the command line, then run the command."""
    parser = argparse.ArgumentParser("adamite", description="The Adam family for PyTorch.")
    run = parser.add_subparsers(dest="verb", required=True).add_parser(
        "run",
        help="run a command with Adamite's optimizers in place of torch's",
        usage="adamite run [options] COMMAND ...",
        description="Run a command so that the optimizers of torch.optim, and those of other packages that "
        "compute the same, become Adamite's in every Python process that it starts. Each option goes to "
        "every optimizer that can take it.",
        epilog="example: adamite run --state-dtype packed torchrun --nproc-per-node 2 train.py",
        allow_abbrev=False,
    )
    for key, flag in FLAGS.items():
        run.add_argument(f"--{key.replace('_', '-')}", **flag)
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="with its own arguments")
    parsed = vars(parser.parse_args())

    command = parsed["command"]
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        run.error("name a command to run, as in: adamite run python train.py")
    options = patching.launched_options() | {key: parsed[key] for key in FLAGS if parsed[key] is not None}
    try:
        patching.check_patch_options(options)
    except (ValueError, RuntimeError) as error:
        run.error(str(error))
    if shutil.which(command[0]) is None:
        exists = os.path.exists(command[0]) and os.path.dirname(command[0])
        _refuse(command[0], *(("not executable", 126) if exists else ("command not found", 127)))
    _exec_command(command, options)


def _exec_command(command: list[str], options: dict[str, Any]) -> NoReturn:
    """Put the options into the environment, and replace this process with the command."""
    _prepend("PYTHONPATH", str(Path(__file__).with_name("startup")))
    os.environ[patching.OPTIONS_VARIABLE] = json.dumps(options)
    # An outer `adamite run` has left a notice already, and speaks for all of its command.
    notice = None if NOTICE_VARIABLE in os.environ else _leave_notice()

    # Windows has no real `exec`, and sends Ctrl-C to all of a console's processes.
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, lambda *_: None)
        try:
            status = subprocess.call([shutil.which(command[0]), *command[1:]])
        except OSError:  # `which` accepts all that PATHEXT lists, such as `.py`, but only programs start.
            _refuse(command[0], "not executable", 126, notice)
        if notice:
            watcher.show(notice)
        sys.exit(status)

    affinity.restore()
    if notice:
        watcher.start(notice)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # Run a script without a shebang line as a shell would.
            os.execvp("sh", ["sh", shutil.which(command[0]) or command[0], *command[1:]])
        _refuse(command[0], str(error.strerror), 126, notice)


def _refuse(program: str, problem: str, status: int, notice: str | None = None) -> NoReturn:
    """Say why the command did not start, and exit with the status that a shell would give."""
    if notice:
        os.unlink(notice)
    hint = f"; try: adamite run python {program}" if program.endswith(".py") else ""
    print(f"adamite run: {program}: {problem}{hint}", file=sys.stderr)
    sys.exit(status)


def _leave_notice() -> str:
    """Write the file that the first optimizer deletes. If it is left at the end, it is printed."""
    with tempfile.NamedTemporaryFile("w", prefix="adamite-run-", delete=False) as notice:
        notice.write(_NOTICE)
    os.environ |= {NOTICE_VARIABLE: notice.name, "ADAMITE_RUN_PID": str(os.getpid())}
    return notice.name


def _prepend(variable: str, path: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [path, os.environ.get(variable)]))
