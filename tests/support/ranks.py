"""Runs a file of scenarios on several gloo ranks, all in one set of processes."""

import datetime
import json
import subprocess
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import environment, python_command

_LOOPBACK = {"linux": {"GLOO_SOCKET_IFNAME": "lo"}, "darwin": {"GLOO_SOCKET_IFNAME": "lo0"}}


def start(module, count, folder):
    variables = environment(**_LOOPBACK.get(sys.platform, {}))
    ranks = [
        subprocess.Popen(python_command(module.__file__, rank, count, folder), env=variables)
        for rank in range(count)
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
    return folder


def main(scenarios):
    """What each rank runs."""
    rank, count, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    torch.set_num_threads(1)
    store, timeout = (folder / "store").as_uri(), datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=count, timeout=timeout)
    failures = {}
    for function in scenarios:
        try:
            function(folder)
            failures[function.__name__] = None
        except BaseException:
            failures[function.__name__] = traceback.format_exc()
    (folder / f"rank{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


def assert_passed(folder, count, name):
    for rank in range(count):
        failure = json.loads((folder / f"rank{rank}.json").read_text())[name]
        assert failure is None, failure
