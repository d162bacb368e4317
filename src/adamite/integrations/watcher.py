"""A small process that shows the launcher's notice if the command ends without having deleted it.

It is run as a script, and imports nothing of Adamite's. It ends as soon as the notice is gone.
"""

import os
import select
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

# Not a low one, which might stand for a closed stream, or be one that a shell script redirects.
_DESCRIPTOR = 173


def start(notice: str) -> None:
    """The command inherits one end of a pipe, and never writes to it. The other closes when it has ended."""
    watched, held = os.pipe()
    os.dup2(held, _DESCRIPTOR)
    command = [sys.executable, "-I", "-S", __file__, notice]
    subprocess.run(command, stdin=watched, stdout=subprocess.DEVNULL, start_new_session=True, check=True)


def show(notice: str) -> None:
    with suppress(OSError):
        text = Path(notice).read_text()
        os.unlink(notice)
        sys.stderr.write(text)


# The fork leaves the command without a child that it did not start, and might wait for.
if __name__ == "__main__" and os.fork() == 0:
    while os.path.exists(sys.argv[1]):
        if select.select([sys.stdin], [], [], 0.25)[0]:
            show(sys.argv[1])
            break
