"""A small process that prints the launcher's notice if the command ends without having deleted that file.

This module is run as a script, and imports nothing of Adamite's. It ends as soon as the notice is gone.
"""

import os
import select
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

# The command's end of the pipe. A low number might be that of a closed stream, or be redirected by a script.
_DESCRIPTOR = 173


def start(notice: str) -> None:
    """Start the watcher on a pipe. The command inherits the write end, so the pipe closes when it exits."""
    read_end, write_end = os.pipe()
    os.dup2(write_end, _DESCRIPTOR)
    command = [sys.executable, "-I", "-S", __file__, notice]
    subprocess.run(command, stdin=read_end, stdout=subprocess.DEVNULL, start_new_session=True, check=True)


def show(notice: str) -> None:
    """Print and delete the notice, if it still exists."""
    with suppress(OSError):
        text = Path(notice).read_text()
        os.unlink(notice)
        sys.stderr.write(text)


# The fork orphans the watcher. Otherwise the command would have a child that it might wait for.
if __name__ == "__main__" and os.fork() == 0:
    while os.path.exists(sys.argv[1]):
        if select.select([sys.stdin], [], [], 0.25)[0]:
            show(sys.argv[1])
            break
