"""The manual's tables of recipes, read from the pages and run row by row.

Wording that a test cannot interpret fails it, so a new or edited row is never passed over.
"""

import math
import pickle
import re
import runpy
import warnings

import internals
import pytest
import torch
from helpers import (
    ROOT,
    ROWS,
    assert_agree,
    assert_identical,
    draw,
    has_gradient,
    parameters,
    params_of,
    paths_taken,
    reference,
    through_a_file,
    train,
    train_rows,
)
from internals import _torch, offload
from torch import nn

import adamite
from adamite.compat.caffe2 import AdamOptimizer, policies
from adamite.optimizers.arguments import OwnOptions

BF16, F16 = torch.bfloat16, torch.float16


def text_of(page):
    """Each link is reduced to its words."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.sub(r"\[([^]\n]*)\]\([^)]*\)", r"\1", text)


def table(page, *header):
    """The rows of the one table on the page whose header starts with these cells."""
    tables = [
        [tuple(cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]) for line in block.splitlines()]
        for block in re.findall(r"(?:^\|.*\n?)+", text_of(page), re.MULTILINE)
    ]
    (rows,) = [lines[2:] for lines in tables if lines[0][: len(header)] == header]
    assert rows
    return rows


def each_row(rows):
    return pytest.mark.parametrize("row", rows, ids=[row[0].replace("`", "") for row in rows])


def code_in(cell):
    return re.findall("`(.*?)`", cell)


def keywords_in(cell):
    return eval(f"dict({', '.join(code for code in code_in(cell) if '=' in code)})", {"torch": torch})


# Memory and precision


@pytest.fixture(autouse=True)
def one_thread(restore_threads):
    """On a busy machine, threads wait for each other far longer than these tiny layers take."""
    torch.set_num_threads(1)


def fit(algorithm, dtype, options, scales=False, in_backward=False):
    """Trains a small network, and returns the bytes that it holds for each parameter after a backward."""
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2)).to(dtype)
    params, inputs = list(model.parameters()), draw((32, 6), dtype, 0)
    optimizer = getattr(adamite, algorithm)(params, lr=0.1 if algorithm == "RAdam" else 0.02, **options)
    scaler, losses, alive = torch.amp.GradScaler("cpu", enabled=scales), [], []

    def gradient_bytes():
        return sum(param.grad.nbytes for param in params if has_gradient(param))

    for param in params:
        param.register_post_accumulate_grad_hook(lambda _: alive.append(gradient_bytes()))
    if in_backward:
        adamite.step_in_backward(optimizer)
    for _ in range(50):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs).float(), inputs[:, :2].float().sin())
        scaler.scale(loss).backward()
        held = gradient_bytes()
        scaler.step(optimizer), scaler.update()
        losses.append(loss.item())

    assert losses[-1] < losses[0] / 5
    assert max(alive) == (max if in_backward else sum)(param.nbytes for param in params)
    arrays = [x for state in optimizer.state.values() for x in state.values() if x.dim()]
    return (held + sum(x.nbytes for x in params + arrays)) / sum(param.numel() for param in params)


PRECISIONS = table("precision.md", "Model", "Option")


@each_row(PRECISIONS)
def test_each_choice_of_precision_trains_in_the_bytes_it_states(row, algorithm):
    model, option, size, _, advice = row
    options = keywords_in(option)
    assert options or option == "none"
    assert fit(algorithm, getattr(torch, model), options, scales="GradScaler" in advice) == int(size)


def test_with_packed_moments_each_choice_trains_in_the_bytes_it_states():
    rows = [row for row in PRECISIONS if row[3]]
    assert rows
    for model, option, _, size, advice in rows:
        options = keywords_in(option) | {"state_dtype": "packed"}
        assert fit("AdamW", getattr(torch, model), options, scales="GradScaler" in advice) == int(size)


MEMORY = table("memory.md", "Model", "Options")


@each_row(MEMORY)
def test_each_way_to_save_memory_trains_in_the_bytes_it_states(row, algorithm, monkeypatch):
    model, cell, figure = row
    size, largest, queued = re.fullmatch(r"(\d+)(, plus the largest gradient and (\d+) MB)?", figure).groups()
    assert not largest or int(queued) << 20 == internals.backward._QUEUE_BYTES
    # All gradients of so small a model would fit in the queue.
    monkeypatch.setattr(internals.backward, "_QUEUE_BYTES", 1)
    assert [code for code in code_in(cell) if "=" not in code] == ["step_in_backward"] * bool(largest)
    options = keywords_in(cell)
    assert options or cell.startswith("none")
    assert fit(algorithm, getattr(torch, model), options, in_backward=bool(largest)) == int(size)


# Paths

PATHS = table("usage.md", "Arguments", "On a CPU", "On an accelerator")
GPU_PATHS = table("gpu.md", "Arguments", "With Triton")
UNSCALING = ", with GradScaler's unscaling inside it"
# What a cell calls a path, and what `explain` calls it. None is an error.
NAMES = {
    "Adamite's fused kernel": "fused",
    "the fused kernel": "fused",
    "one tensor at a time": "single-tensor",
    "`torch._foreach` ops, in buckets": "foreach",
    "foreach": "foreach",
    "the Triton kernel": "triton",
    "an error": None,
    "an error, outside Triton's interpreter": None,
}
# These cells name the path with Triton, and the path on a device for which torch has operators.
EITHER = {
    "Adamite's Triton kernel on CUDA and ROCm; otherwise torch's choice": ("triton", "foreach"),
    "the Triton kernel or torch's fused operator, or an error": ("triton", "torch fused"),
    "the Triton kernel, or an error": ("triton", None),
}


def alternatives(cell):
    """In "`foreach=True` or `False`" the second is another value for the same keyword."""
    codes = code_in(cell)
    assert codes or cell == "none"
    whole = [code if "=" in code else f"{codes[0].partition('=')[0]}={code}" for code in codes]
    return [keywords_in(f"`{code}`") for code in whole] or [{}]


def assert_takes(name, arguments, device, unscales=None):
    optimizer = adamite.AdamW(parameters([(9,)], device=device), **arguments)
    if name is None:
        with pytest.raises(RuntimeError, match=next(iter(arguments))):
            train(optimizer, 1)
        return
    if unscales is None:
        assert paths_taken(train(optimizer, 1)) == {name}
        return
    (param,), grad = params_of(optimizer), draw((9,), torch.float32, 1000).to(device)
    scaler = torch.amp.GradScaler(device, init_scale=1024.0)
    scaler.scale(param @ grad).backward()
    scaler.step(optimizer)
    assert paths_taken(optimizer) == {name}
    assert_agree(optimizer, train(reference("AdamW", parameters([(9,)])), 1))
    # The scaler's own pass would have overwritten the gradient.
    assert_identical(param.grad, grad * (1024 if unscales else 1))


@pytest.fixture
def other_accelerator(monkeypatch):
    """Meta tensors stand for those of a device that has torch's operators and no Triton."""
    monkeypatch.setattr(_torch, "fused_devices", lambda: ["meta"])
    monkeypatch.setattr(_torch, "foreach_devices", lambda: ["meta"])
    return "meta"


@each_row(PATHS)
def test_the_arguments_give_the_stated_path_on_a_cpu(row, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for arguments in alternatives(row[0]):
        assert_takes(NAMES[row[1].removesuffix(UNSCALING)], arguments, "cpu", row[1].endswith(UNSCALING))


@each_row(PATHS)
def test_the_arguments_give_the_stated_path_on_an_accelerator(row, gpu, other_accelerator):
    names = [NAMES[row[1]]] * 2 if row[2] == "the same" else EITHER[row[2]]
    for arguments in alternatives(row[0]):
        for name, device in zip(names, (gpu.device, other_accelerator)):
            assert_takes(name, arguments, device)


@each_row(GPU_PATHS)
def test_the_gpu_page_gives_the_path_with_triton_and_without(row, gpu, other_accelerator):
    cell, with_triton, without = row
    names = [NAMES[words] for words in with_triton.removesuffix(UNSCALING).split(", or ")]
    others = {
        "the same": names,
        "torch's choice: foreach, or one tensor at a time": ["foreach"],
        "torch's fused operator, or an error": ["torch fused"],
        "an error": [None],
    }[without]
    for arguments, name, other in zip(alternatives(cell), names, others, strict=True):
        assert_takes(name, arguments, gpu.device, with_triton.endswith(UNSCALING))
        assert_takes(other, arguments, other_accelerator)


# Options

OPTIONS = table("usage.md", "Option", "Effect", "Per group")


def has_key(key):
    return lambda optimizer, param: key in optimizer.state[param]


def stands_still(optimizer, param):
    return bool((param == 1).all())


def is_in_the_statistics(optimizer, param):
    try:
        return [each is param for each in params_of(optimizer)].index(True) in adamite.statistics(optimizer)
    except ValueError:  # No group asks for them.
        return False


def has_triton_row(optimizer, param):
    number = [each is param for each in params_of(optimizer)].index(True)
    return bool(re.search(rf"^{number} +triton", adamite.explain(optimizer), re.MULTILINE))


# A value for each option, the gradient to give, and how to tell from a parameter that the option has acted.
# The weights are bfloat16 ones, which a step that rounds to nearest cannot move.
SIGNS = {
    "master_weights": (True, 1.0, has_key("master_remainder")),
    "stochastic_rounding": (False, 1.0, stands_still),
    "state_dtype": ("packed", 1.0, has_key("packed_moments")),
    "offload_state": (True, 1.0, lambda x, param: bool(offload.device_of(x.state[param]["exp_avg"]))),
    "ema_decay": (0.5, 1.0, has_key("weight_ema")),
    "sparse": ("rowwise", 1.0, lambda x, param: x.state[param]["exp_avg_sq"].dim() == 1),
    "max_grad_norm": (1.0, 1.0, lambda x, param: bool(x.state[param]["exp_avg"].max() < 0.05)),
    "skip_nonfinite": (True, math.nan, lambda _, param: bool(param.isfinite().all())),
    "track_norms": (True, 1.0, is_in_the_statistics),
    "backend": ("triton", 1.0, has_triton_row),
}


@pytest.fixture
def gpu(gpu):
    gpu.allow_offloading()
    yield gpu
    if gpu.device == "cpu":
        gpu.release_offloaded_state()


def check_option(row, device, **common):
    (name,), is_per_group = code_in(row[0]), {"yes": True, "no": False}[row[2]]
    value, fill, has_acted = SIGNS[name]

    def acted(in_group, in_constructor):
        params = [torch.ones(ROWS, 4, dtype=BF16, device=device, requires_grad=True) for _ in range(2)]
        groups = [{"params": params[:1], **in_group}, {"params": params[1:]}]
        optimizer = adamite.Adam(groups, **common, **in_constructor)
        for param, group in zip(params, optimizer.param_groups):
            grad = torch.full_like(param, fill)
            param.grad = grad.to_sparse(1) if group.get("sparse") else grad
        optimizer.step()
        return [has_acted(optimizer, param) for param in params]

    assert acted({}, {}) == [False, False]
    assert acted({}, {name: value}) == [True, True]
    if is_per_group:
        assert acted({name: value}, {}) == [True, False]
    else:
        with pytest.raises(ValueError, match=f"{name} .* not a group option"):
            acted({name: value}, {})


@each_row([row for row in OPTIONS if not re.search("GPU|Triton", row[1])])
def test_an_option_acts_only_when_given_and_per_group_where_it_says_so(row):
    check_option(row, "cpu")


@each_row([row for row in OPTIONS if re.search("GPU|Triton", row[1])])
def test_so_is_an_option_for_a_gpu(row, gpu, monkeypatch):
    if "insists" in row[1]:  # Where Triton is the default, insisting on it would not show.
        monkeypatch.setattr(internals.triton, "is_wanted", lambda _, options: bool(options.backend))
    check_option(row, gpu.device)


def test_every_option_is_listed():
    assert {name for row in OPTIONS for name in code_in(row[0])} == OwnOptions.__annotations__.keys()


# Checkpoints

STATE = table("checkpoints.md", "Key", "Holds", "When")
# `(class, dtype, options, the conditions of the table that this meets)`
RUNS = [
    ("Adam", torch.float32, {}, set()),
    ("RAdam", BF16, {"stochastic_rounding": True}, set()),
    ("SparseAdam", torch.float32, {}, set()),
    ("NAdam", BF16, {}, {"`NAdam`"}),
    ("AdamW", torch.float32, {"amsgrad": True}, {"`amsgrad`"}),
    ("AdamW", torch.float32, {"state_dtype": "packed"}, {'`state_dtype="packed"`'}),
    ("AdamW", torch.float32, {"master_weights": True}, set()),
    ("AdamW", BF16, {"master_weights": True}, {"`master_weights`, bfloat16"}),
    ("AdamW", F16, {"master_weights": True}, {"`master_weights`, float16"}),
    ("AdamW", BF16, {"ema_decay": 0.5}, {"`ema_decay`"}),
]


def conditions(run):
    return {"always"} | run[3] | (set() if "state_dtype" in run[2] else {"unless they are packed"})


def saved_state(run, steps=2):
    kind, dtype, options, _ = run
    optimizer = getattr(adamite, kind)(parameters([(ROWS, 4)], dtype), **options)
    adamite.init_state(optimizer)
    (train_rows if kind == "SparseAdam" else train)(optimizer, steps)
    return optimizer, through_a_file(optimizer.state_dict())["state"][0]


@pytest.mark.parametrize("run", RUNS, ids=lambda run: str(run[:3]))
def test_a_checkpoint_has_the_listed_keys_and_no_others(run):
    listed = {key for keys, _, when in STATE if when in conditions(run) for key in code_in(keys)}
    assert saved_state(run)[1].keys() == listed


@each_row(STATE)
def test_a_state_entry_holds_what_it_says(row):
    keys, holds, when = row
    runs = [run for run in RUNS if when in conditions(run)]
    assert runs
    for run in runs:
        optimizer, state = saved_state(run)
        (param,), (master,) = params_of(optimizer), optimizer.master_parameters()
        for key in code_in(keys):
            value = state[key]
            if f"an int in `{run[0]}`" in holds:
                assert type(value) is int
            else:
                assert value.shape == (() if "0-d" in holds else param.shape)
                # A second dtype in a cell is that of something else.
                for name in re.findall(r"\b(?:int|b?float)\d+", holds)[:1]:
                    assert value.dtype == getattr(torch, name)
            if "finished updates" in holds:
                assert value == 2
            if "added to the bits of the weight" in holds:
                assert value.any()
                assert_identical((param.float().view(torch.int32) + value).view(torch.float32), master)
            if "the float32 weight" in holds:
                assert_identical(value, master)
            if "zero while `step` is 0" in holds:
                assert value.all() and not saved_state(run, steps=0)[1][key].any()


# Values of each setting other than its default.
VALUES = {
    **dict.fromkeys(["foreach", "fused", "stochastic_rounding"], (True, False)),
    **dict.fromkeys(["capturable", "differentiable", "offload_state", "skip_nonfinite"], (True,)),
    **dict.fromkeys(["master_weights", "amsgrad", "maximize"], (True,)),
    **dict.fromkeys(["track_norms", "caution", "cautious_weight_decay", "corrected_weight_decay"], (True,)),
    **dict.fromkeys(
        ["max_grad_norm", "ema_decay", "clipping_threshold", "lr", "eps", "weight_decay"], (0.5, 0.25)
    ),
    "backend": ("triton",),
    "state_dtype": (BF16, "packed"),
    "sparse": ("lazy", "rowwise"),
    "betas": ((0.5, 0.75), (0.25, 0.5)),
}
SOURCES = table("checkpoints.md", "Setting", "Comes from")
# Whose value counts, given the arguments of the live optimizer and of the one that saved.
RULES = {
    "the live optimizer": lambda live, file: live,
    "the live optimizer where they are set, and otherwise the file": lambda live, file: live or file,
    "the file where it has one, as a schedule may have changed it, and otherwise the live optimizer": (
        lambda live, file: file or live
    ),
    "the file": lambda live, file: file,
}


def setting(optimizer, name):
    """The constructor keeps what is never saved out of the groups."""
    return (optimizer._unsaved | optimizer.param_groups[0]).get(name)


@each_row(SOURCES)
def test_after_a_load_a_setting_comes_from_where_it_says(row):
    words, _, remark = row[1].partition("; ")
    assert remark in ("", "they are pickled, but never in a state dict")
    rest = VALUES.keys() - {name for cell, _ in SOURCES for name in code_in(cell)}
    for name in rest if row[0] == "everything else" else code_in(row[0]):
        choices = [{}, *({name: value} for value in VALUES[name])]
        for live, file in ((x, y) for x in choices for y in choices):
            optimizer, saver, expected = (
                adamite.Adam(parameters([(3,)]), **x) for x in (live, file, RULES[words](live, file))
            )
            saved = through_a_file(saver.state_dict())
            optimizer.load_state_dict(saved)
            assert all(setting(saver, key) == value for key, value in file.items())
            assert setting(optimizer, name) == setting(expected, name), (live, file)
            if remark:
                assert name not in repr(saved)
                assert setting(pickle.loads(pickle.dumps(saver)), name) == setting(saver, name)


# Caffe2's policies

POLICIES = {code_in(name)[0]: cell for name, cell in table("migration.md", "`policy`", "Keywords")}


def policy_keywords(policy):
    cell = POLICIES[policy]
    names = policy_keywords("constantThenLinearWarmup") if cell.startswith("those three") else []
    if borrowed := re.search(r"`(\w+)`'s with the prefix `(\w+)`", cell):
        return names + [borrowed[2] + name for name in policy_keywords(borrowed[1])]
    for name in code_in(cell):  # A composite gets two pieces, both with the policy `exp`.
        names += sorted({name.replace("<j>", j).replace("<keyword>", "gamma") for j in "01"})
    return names


def two_values(keyword, position):
    """Rates and multipliers differ by position, or it would not matter when one gives way to the next."""
    for pattern, values in {
        "_policy$": ("exp", "fixed"),
        "num_iters$": ([3, 9], [5, 9]),
        "active_first$": (True, False),
        "max_iter$": (16, 20),
        "(num_iter_2|n2)$": (8, 10),
        "(num_iter|num_iter_1|period|step_?size|n1)$": (3, 4),
        "t_mult$": (1.0, 2.0),
    }.items():
        if re.search(pattern, keyword):
            return values
    return 0.75 / (1 + position), 0.875


def test_every_policy_is_listed():
    assert POLICIES.keys() == policies.POLICIES.keys()


@pytest.mark.parametrize("policy", POLICIES)
def test_a_policy_trains_with_its_keywords_heeds_each_and_reads_no_other(policy):
    def trained(**changes):
        (param,) = parameters([(5,)])
        optimizer = AdamOptimizer([param], alpha=0.01, policy=policy, **given | changes)
        for _ in range(14):
            optimizer.zero_grad()
            param.sum().backward()
            optimizer.step()
        return param.sum()

    values = {name: two_values(name, position) for position, name in enumerate(policy_keywords(policy))}
    given = {name: first for name, (first, _) in values.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "AdamOptimizer")
        loss = trained()
    assert loss < parameters([(5,)])[0].sum()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "AdamOptimizer")  # A piece that is `fixed` takes no gamma.
        assert [name for name, (_, other) in values.items() if trained(**{name: other}) == loss] == []

    class Noting(dict):
        def __contains__(self, key):
            asked.add(key)
            return super().__contains__(key)

    asked = set()
    policies.POLICIES[policy](policies.Keywords(Noting(given)))
    assert asked == given.keys()


# Examples


@each_row(table("index.md", "Command", "Shows"))
def test_an_example_is_run_by_some_test_and_has_the_help_it_promises(row, monkeypatch, capsys):
    """They take too long to run twice."""
    (script,) = re.fullmatch(r"`python (\S+)(?: \[FILE\])?`", row[0]).groups()
    runners = [ROOT / "tests" / x for x in ("structure/test_docs.py", "integrations/test_trainers.py")]
    call = rf'run_python\(.*"{re.escape((ROOT / script).name)}"'
    assert (ROOT / script).is_file() and any(re.search(call, x.read_text(encoding="utf-8")) for x in runners)
    if "`--help`" in row[1]:
        monkeypatch.setattr("sys.argv", [script, "--help"])
        monkeypatch.syspath_prepend((ROOT / script).parent)  # As Python does for a script.
        with pytest.raises(SystemExit, match="0"):
            runpy.run_path(str(ROOT / script), run_name="__main__")
        assert "--steps" in capsys.readouterr().out
