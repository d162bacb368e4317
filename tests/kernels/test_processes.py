"""The fused kernel among threads, processes and unhelpful machines."""

import copy
import ctypes
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import (
    assert_agree,
    assert_same_bits,
    parameters,
    reference,
    run_code,
    run_python,
    train,
)
from internals import threads
from sources import PACKAGE

import adamite

TRAIN = """
import torch, adamite
from helpers import assert_agree, parameters, paths_taken, reference, train

def check(dtype=torch.float32, **arguments):
    params = parameters([(100_000,)], dtype)
    theirs = train(reference("AdamW", params), 2)
    ours = train(adamite.AdamW(params, **arguments), 2)
    assert_agree(ours, theirs)
    return paths_taken(ours)
"""


def test_two_optimizers_on_two_threads(restore_threads):
    torch.set_num_threads(2)

    def run(algorithm):
        return train(getattr(adamite, algorithm)(parameters([(50_000,), (3,)])), 50)

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(run, ["AdamW", "NAdam"]))
    assert_same_bits(together[0], run("AdamW"))
    assert_same_bits(together[1], run("NAdam"))


WORKER = """
import sys, numpy, torch, adamite

def step(optimizer):
    # With NumPy, because torch's own parallel ops hang in a forked child.
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = torch.from_numpy(numpy.ones(len(param), numpy.float32))
    optimizer.step()
    assert numpy.allclose(param.detach().numpy(), -0.1 * optimizer.state[param]["step"].item())

if __name__ == "__main__":
    torch.set_num_threads(2)
    optimizer = adamite.Adam([torch.zeros(200_000, requires_grad=True)], lr=0.1)
    step(optimizer)
    context = torch.multiprocessing.get_context(sys.argv[1])
    worker = context.Process(target=step, args=(optimizer,), daemon=True)
    worker.start()
    worker.join(200)
    print(worker.exitcode)
"""


@pytest.mark.parametrize("method", torch.multiprocessing.get_all_start_methods()[:2])
def test_a_worker_process_steps_after_its_parent_has(method, tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    assert run_python(tmp_path / "worker.py", method).strip() == "0"


SHARING = """
import torch, adamite

def three_steps(optimizer):
    for param in optimizer.state:
        param.grad = torch.ones_like(param)
    for _ in range(3):
        optimizer.step()

if __name__ == "__main__":
    optimizer = adamite.NAdam([torch.zeros(5, requires_grad=True).share_memory_() for _ in range(3)])
    adamite.init_state(optimizer)
    counters = torch.zeros(1), torch.zeros(()), torch.zeros(1, dtype=torch.int64)
    for state, step in zip(optimizer.state.values(), counters):
        state.update(step=step, mu_product=torch.ones(1))
        for tensor in state.values():
            tensor.share_memory_()
    products = [state["mu_product"] for state in optimizer.state.values()]
    worker = torch.multiprocessing.get_context("spawn").Process(target=three_steps, args=(optimizer,))
    worker.start()
    worker.join(200)
    print(*map(int, counters), all(product < 1 for product in products))
    optimizer.load_state_dict(optimizer.state_dict())
    three_steps(optimizer)
    print(*map(int, counters))
"""


def test_counters_in_shared_memory_stay_there_through_a_pickle_and_a_round_trip(tmp_path):
    (tmp_path / "sharing.py").write_text(SHARING)
    assert run_python(tmp_path / "sharing.py").splitlines() == ["3 3 3 True", "6 6 6"]


def test_the_package_works_from_a_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "package.zip", "w") as archive:
        for file in PACKAGE.rglob("*.py"):
            archive.write(file, file.relative_to(PACKAGE.parent))
    code = f"import sys\nsys.path.insert(0, {str(tmp_path / 'package.zip')!r})\n{TRAIN}\n"
    code += "print(*check(), 'package.zip' in adamite.__file__)"
    assert run_code(code).split() == ["fused", "True"]


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS finds no loaded library by its bare name")
def test_torchs_library_is_found_when_it_is_not_in_torchs_folder(monkeypatch, tmp_path):
    expected = ctypes.cast(threads.entry_point(), ctypes.c_void_p).value
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    assert ctypes.cast(threads.entry_point.__wrapped__(), ctypes.c_void_p).value == expected


def test_without_that_library_llvmlite_is_not_blamed():
    code = f"""
import sys, pytest
{TRAIN}
adamite.kernels.cpu.threads._LIBRARIES[sys.platform] = "no_such_library"
with pytest.warns(RuntimeWarning, match="needs torch's thread pool, .*no_such_library") as caught:
    print(*check(), "llvmlite" in str(caught[0].message))
"""
    assert run_code(code).split() == ["single-tensor", "False"]


def test_numba_is_not_imported_and_no_file_is_written(tmp_path):
    code = f"import sys\n{TRAIN}\nprint(*check(), *check(torch.float64), 'numba' in sys.modules)"
    variables = {"NUMBA_DISABLE_JIT": 1, "NUMBA_CACHE_DIR": tmp_path, "XDG_CACHE_HOME": tmp_path}
    before = {file for file in PACKAGE.rglob("*") if file.is_file() and file.suffix != ".pyc"}
    assert run_code(code, PYTHONWARNINGS="error::RuntimeWarning", **variables).split() == [
        "fused",
        "fused",
        "False",
    ]
    assert {file for file in PACKAGE.rglob("*") if file.is_file() and file.suffix != ".pyc"} == before
    assert not [*tmp_path.iterdir()]


def test_a_loop_that_cannot_be_compiled_gives_way_to_tensor_ops(monkeypatch):
    from internals import compiler, loader

    def fail(emit):
        raise RuntimeError("LLVM IR parsing error")

    monkeypatch.setattr(compiler, "compile_loop", fail)
    monkeypatch.setattr(loader, "address", loader.address.__wrapped__)
    monkeypatch.setattr(loader, "_failures", {})
    theirs = train(reference("AdamW", parameters()), 2)
    with pytest.warns(RuntimeWarning, match=r"could not be compiled \(LLVM IR parsing error"):
        ours = train(adamite.AdamW(parameters()), 2)
    assert_agree(ours, theirs)
    assert "single-tensor  the fused kernel could not be compiled" in adamite.explain(ours)
    with pytest.raises(RuntimeError, match="fused=True cannot be honoured"):
        train(adamite.AdamW(parameters(), fused=True), 1)


def test_without_llvmlite_the_default_warns_once_and_fused_raises():
    code = f"""
import sys, warnings, pytest
sys.modules["llvmlite"] = None
{TRAIN}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(*check(), *check(torch.float64), sum("needs llvmlite" in str(w.message) for w in caught))
with pytest.raises(RuntimeError, match="fused=True cannot be honoured"):
    check(fused=True)
"""
    assert run_code(code).split() == ["single-tensor", "single-tensor", "1"]


def with_denormal_moments(eps):
    (param,) = parameters([(100_000,)])
    optimizer = train(adamite.Adam([param], eps=eps), 1)
    for key in ("exp_avg", "exp_avg_sq"):
        optimizer.state[param][key].fill_(1e-40)
    param.grad.zero_()
    return optimizer, param


def test_denormals_are_flushed_inside_the_kernel_only(restore_threads):
    from internals import IS_X86

    torch.set_num_threads(2)
    optimizer, param = with_denormal_moments(1e-8)
    optimizer.step()
    assert optimizer.state[param]["exp_avg"].any() != IS_X86
    assert (torch.full((1_000_000,), 1e-38) / 100).all()  # On every thread of the pool.


def test_denormals_are_kept_when_eps_is_zero():
    ours, param = with_denormal_moments(0.0)
    theirs = reference("Adam", [param])
    theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
    theirs.param_groups[0]["foreach"] = False
    assert_agree(train(ours, 1, scale=0.0), train(theirs, 1, scale=0.0))
    assert param.isfinite().all()


@pytest.mark.parametrize(("dtype", "tiny"), [(torch.float32, 1e-39), (torch.float64, 1e-309)], ids=str)
def test_denormal_moments_are_flushed_only_if_every_groups_eps_allows_it(dtype, tiny):
    from internals import IS_X86

    def are_kept(library, other_eps):
        first, second = parameters([(64,), (64,)], dtype)
        optimizer = train(library.Adam([{"params": [first]}, {"params": [second], "eps": other_eps}]), 1)
        optimizer.state[first]["exp_avg"].fill_(tiny)
        return bool(train(optimizer, 1, scale=0.0).state[first]["exp_avg"].any())

    assert are_kept(torch.optim, 1e-15) and are_kept(adamite, 1e-16)
    assert are_kept(adamite, 1e-15) != IS_X86
