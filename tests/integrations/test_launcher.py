"""`adamite run`, as a shell would use it."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest
from helpers import environment, python_command
from internals import launcher, patching, sitecustomize

from adamite.optimizers.arguments import OwnOptions

NOTHING = "adamite: nothing was replaced"

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell and signals")


@pytest.fixture
def start(tmp_path):
    """The launcher must leave no file behind."""
    (temporary := tmp_path / "tmp").mkdir()

    def start(*arguments, entry=("-m", "adamite"), **variables):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(
            python_command(*entry, "run", *arguments),
            env=environment(TMPDIR=temporary) | variables,
            cwd=tmp_path,
            text=True,
            start_new_session=True,
            **pipes,
        )

    yield start
    assert not list(temporary.glob("adamite*"))


def script(folder, code, name="script.py"):
    (folder / name).write_text(textwrap.dedent(code))
    return folder / name


def test_arguments_streams_and_the_status_pass_through_and_python_pays_nothing(start, tmp_path):
    (tmp_path / "own").mkdir()
    script(tmp_path / "own", "import sys; sys.runs = getattr(sys, 'runs', 0) + 1", "sitecustomize.py")
    file = script(
        tmp_path,
        """
        import sys
        modules = sorted(sys.modules)
        import json, sitecustomize
        print(json.dumps([sys.argv[1:], sys.stdin.read(), sys.path, sitecustomize.__file__, sys.runs]))
        print(*modules)
        print("to stderr", file=sys.stderr)
        sys.exit(7)
        """,
    )
    arguments = [file, "--state-dtype", "x", "-h", "--", "a b", "", "$HOME", "é"]
    variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "own"), environment()["PYTHONPATH"]])}
    # On Windows the script is a program with a zip file at its end, which Python can run too.
    console_script = Path(sysconfig.get_path("scripts"), "adamite" + sysconfig.get_config_var("EXE"))
    process = start("--master-weights", sys.executable, *arguments, entry=[console_script], **variables)
    out, err = process.communicate("to stdin")
    alone = subprocess.run(
        python_command(*arguments),
        input="to stdin",
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 7 and out.splitlines()[0] == alone.stdout.splitlines()[0]
    assert set(out.splitlines()[-1].split()) - set(alone.stdout.splitlines()[-1].split()) <= {
        "__future__",
        "atexit",
    }
    assert [line[: len(NOTHING)] for line in err.splitlines()] == ["to stderr", NOTHING]


def test_a_script_that_the_system_cannot_start_is_refused_with_a_hint(start, tmp_path):
    """Python's installer for Windows adds `.py` to PATHEXT. Elsewhere, the interpreter here is missing."""
    script(tmp_path, "#!/no/such/python\n", "train.py").chmod(0o755)
    process = start("./train.py", PATHEXT=".EXE;.PY")
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 126 and line.endswith("; try: adamite run python ./train.py")


@needs_posix
def test_each_signal_arrives_once(start, tmp_path):
    file = script(
        tmp_path,
        """
        import signal
        wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        print("ready", flush=True)
        while True:
            print(signal.Signals(signal.sigwait(wanted)).name, flush=True)
        """,
    )
    process = start("--", sys.executable, file)
    assert process.stdout.readline() == "ready\n"
    for send, name in [(os.killpg, "SIGINT"), (os.kill, "SIGTERM"), (os.killpg, "SIGUSR1")]:
        send(process.pid, getattr(signal, name))
        assert process.stdout.readline() == f"{name}\n"
    process.kill()
    out, err = process.communicate(timeout=60)
    assert (process.returncode, out) == (-signal.SIGKILL, "") and err.count(NOTHING) == 1


@needs_posix
def test_a_shell_keeps_its_signals_and_is_told_if_it_built_nothing(start):
    process = start("sh", "-c", "kill -PIPE $$")
    assert process.communicate()[1].count(NOTHING) == 1 and process.returncode == -signal.SIGPIPE


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_getaffinity")
def test_the_command_keeps_its_processors_and_needs_no_shebang(start, tmp_path):
    script(tmp_path, '"$1" -c "import os; print(os.sched_getaffinity(0))"', "job").chmod(0o755)
    out, _ = start("./job", sys.executable, OMP_PROC_BIND="true").communicate()
    assert out == f"{os.sched_getaffinity(0)}\n"


@needs_posix
def test_the_flags_reach_a_shells_python_and_what_that_spawns(start, tmp_path):
    file = script(
        tmp_path,
        """
        import json, os
        import adamite, torch  # In this order, torch is imported while Adamite is half done.

        def report(rank):
            optimizer = torch.optim.AdamW([torch.ones(2, requires_grad=True)])
            own = {key: str(value) for key, value in optimizer.defaults.items()}
            print(json.dumps(own | {"max_grad_norm": optimizer.max_grad_norm}), flush=True)

        if __name__ == "__main__":
            try:
                os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                torch.multiprocessing.spawn(report)
            adamite.patch(ema_decay=0.25)
            report(0)
        """,
    )
    flags = [
        "--state-dtype=bfloat16",
        "--no-stochastic-rounding",
        "--ema-decay",
        "0.5",
        "--max-grad-norm",
        "2",
    ]
    process = start(*flags, "sh", "-c", f'"$0" {file.name}; true', sys.executable)
    out, err = process.communicate()
    shared = {"state_dtype": "torch.bfloat16", "stochastic_rounding": "False", "max_grad_norm": 2}
    spawned, patched_again = map(json.loads, out.splitlines())
    assert spawned.items() >= (shared | {"ema_decay": "0.5"}).items()
    assert patched_again.items() >= (shared | {"ema_decay": "0.25"}).items()
    assert err.count("adamite: replaced torch.optim.AdamW") == 2 and NOTHING not in err


def test_a_nested_launcher_adds_its_flags_and_a_package_may_be_the_first_to_import_torch(start, tmp_path):
    file = script(
        tmp_path,
        """
        from lion_pytorch import Lion  # torch is imported while this class's module is half done.
        import sys, torch, adamite

        for kind in (Lion, adamite.AdamW):
            print(kind([torch.ones(2, requires_grad=True)]).defaults["ema_decay"])
        print(*{"bitsandbytes", "lightning", "schedulefree", "transformers"} & sys.modules.keys())
        """,
    )
    inner = python_command("-m", "adamite", "run", "--master-weights", sys.executable, file)
    out, err = start("--ema-decay", "0.5", *inner).communicate()
    assert out == "0.5\n0.5\n\n"
    assert [line.partition(";")[0] for line in err.splitlines()] == [
        f"adamite: {what}, with master_weights=True, ema_decay=0.5"
        for what in ("replaced lion_pytorch.lion_pytorch.Lion by adamite.Lion", "built adamite.AdamW")
    ]


def test_the_patch_waits_for_every_module_that_it_looks_into():
    assert set(sitecustomize.NEEDED_WHOLE) == {"torch", "adamite", *patching.HOOKED_MODULES}


@needs_posix
def test_an_interpreter_without_adamite_says_so_once_and_runs(start, tmp_path):
    subprocess.run(python_command("-m", "venv", "--without-pip", tmp_path / "bare"), check=True)
    script(tmp_path / "bare", "", "torch.py")
    code = "import subprocess, sys, torch; subprocess.run([sys.executable, '-c', 'import torch; print(1)'])"
    # The launcher must not hand this checkout on.
    command = 'PYTHONPATH=${PYTHONPATH%%:*}; cd bare; bin/python -c pass; bin/python -c "$0"'
    out, err = start("sh", "-c", command, code).communicate()
    lacking, nothing = err.splitlines()
    assert out == "1\n" and nothing.startswith(NOTHING)
    assert "bare/bin/python keeps torch's optimizers: No module named 'adamite'" in lacking


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([], 2, "name a command"),
        (["--ema-decay", "2", "true"], 2, "ema_decay"),
        (["--state-dtype", "int8", "true"], 2, "--state-dtype"),
        (["--state-dtype", "packed", "--sparse", "rowwise", "true"], 2, "rowwise"),
        (["--state", "packed", "true"], 2, "--state"),
        (["train.py"], 127, "try: adamite run python train.py"),
        ([__file__], 126, "not executable"),
    ],
)
def test_a_bad_command_line_starts_nothing(monkeypatch, capsys, arguments, status, cause):
    monkeypatch.setattr("sys.argv", ["adamite", "run", *arguments])
    monkeypatch.setenv("PATHEXT", ".EXE")  # Windows would otherwise take a `.py` file for a command.
    monkeypatch.delattr(launcher, "_exec_command")
    with pytest.raises(SystemExit) as ended:
        launcher.main()
    assert ended.value.code == status and cause in capsys.readouterr().err


def test_every_option_has_a_flag_that_help_explains(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["adamite", "run", "--help"])
    with pytest.raises(SystemExit):
        launcher.main()
    shown = " ".join(capsys.readouterr().out.split())
    for key in OwnOptions.__optional_keys__:
        assert f"--{key.replace('_', '-')}" in shown and launcher.FLAGS[key]["help"][:30] in shown
