import numpy as np
import pytest
import torch
from helpers import (
    FUSED,
    ROWS,
    Path,
    assert_agree,
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    row_gradient,
    snapshot,
    through_a_file,
    train_rows,
)
from hypothesis import given
from hypothesis import strategies as st
from oracle import Oracle, as_array
from strategies import configurations

import adamite


@pytest.fixture(
    params=[
        pytest.param(FUSED, id="fused"),
        pytest.param(Path("tensor ops", {"foreach": False}), id="tensor-ops"),
        pytest.param(Path("cuda", {}, "cuda"), id="cuda", marks=pytest.mark.cuda),
    ]
)
def path(request):
    return request.param


@given(
    configurations(),
    st.sampled_from(["lazy", "rowwise"]),
    st.sampled_from([(), (1,), (37,), (2, 9)]),
    st.lists(st.lists(st.integers(0, ROWS - 1), max_size=20), min_size=7, max_size=7),
)
def test_listed_rows_follow_the_classs_own_formula(path, configuration, mode, row_shape, listings):
    algorithm, settings = configuration
    (param,) = path.params([(ROWS, *row_shape)], torch.float64)
    optimizer = path.optimizer(algorithm, [param], sparse=mode, **settings)
    oracle = Oracle(algorithm, param, **settings)
    for step, rows in enumerate(listings):
        param.grad = row_gradient(param, rows, step)
        optimizer.step()
        oracle.step(param.grad.to_dense(), sorted(set(rows)), rowwise=mode == "rowwise")
    tolerance = 1e-7 if algorithm == "NAdam" else 1e-12
    np.testing.assert_allclose(as_array(param), oracle.w, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("sparse_dim", [1, 2])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float16, {}),
        (torch.complex64, {}),
        (torch.bfloat16, {"master_weights": True}),
        (torch.bfloat16, {"stochastic_rounding": True}),
        (torch.float32, {"state_dtype": torch.bfloat16}),
    ],
)
def test_listing_every_row_gives_the_dense_result(path, algorithm, dtype, options, sparse_dim):
    dense, lazy = (
        path.optimizer(
            algorithm, path.params([(ROWS, 21)], dtype), weight_decay=0.1, sparse="lazy", **options
        )
        for _ in range(2)
    )
    for step in range(7):
        give_gradients(params_of(dense), step)
        params_of(lazy)[0].grad = params_of(dense)[0].grad.to_sparse(sparse_dim)
        dense.step(), lazy.step()
    if path is FUSED:
        assert paths_taken(lazy) == {"fused rows"}
        assert_same_bits(lazy, dense)
    else:
        torch.testing.assert_close(list(lazy.master_parameters()), list(dense.master_parameters()))


def test_an_embedding_and_a_dense_layer_share_one_optimizer(path):
    def run(build):
        torch.manual_seed(0)
        table, layer = torch.nn.Embedding(50, 8, sparse=True), torch.nn.Linear(8, 1)
        optimizers = build(table.to(path.device), layer.to(path.device))
        for step in range(5):
            table.zero_grad(), layer.zero_grad()
            layer(table(torch.tensor([step, 9, 9], device=path.device))).square().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
        return table.weight, layer.weight

    def ours(table, layer):
        groups = [{"params": table.parameters(), "sparse": "lazy"}, {"params": layer.parameters()}]
        return [path.optimizer("Adam", groups, eps=1e-12)]

    def theirs(table, layer):
        return torch.optim.SparseAdam(table.parameters(), eps=1e-12), torch.optim.Adam(layer.parameters())

    torch.testing.assert_close(run(ours), run(theirs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options", [{}, {"amsgrad": True, "master_weights": True}, {"state_dtype": torch.bfloat16}]
)
def test_rowwise_state_has_one_second_moment_a_row_and_resumes(path, dtype, options):
    original = train_rows(
        path.optimizer("AdamW", path.params([(ROWS, 20)], dtype), sparse="rowwise", **options), 3
    )
    (param,) = params_of(original)
    assert original.state[param]["exp_avg_sq"].shape == (ROWS,)
    resumed = path.optimizer("AdamW", [torch.nn.Parameter(param.detach().clone())])
    resumed.load_state_dict(through_a_file(original.state_dict()))
    assert_same_bits(train_rows(resumed, 3, 3), train_rows(original, 3, 3))


def test_rowwise_takes_over_full_moments_and_a_dense_gradient(path):
    (param,) = path.params([(ROWS, 5)], torch.float64)
    oracle = Oracle("Adam", param, lr=1e-3)
    optimizer = path.optimizer("Adam", [param], sparse="rowwise")
    for step, (make_sparse, rowwise) in enumerate([(False, False), (True, True), (False, True)]):
        give_gradients([param], step)
        if step == 1:
            oracle.v[:] = oracle.v.mean(1, keepdims=True)
        oracle.step(param.grad, rowwise=rowwise)
        param.grad = param.grad.to_sparse(1) if make_sparse else param.grad
        optimizer.step()
    np.testing.assert_allclose(as_array(param), oracle.w, rtol=1e-12)


@pytest.mark.parametrize("index", [-1, ROWS, 2**40])
@pytest.mark.parametrize("mode", ["lazy", "rowwise"])
def test_an_index_out_of_range_raises_before_any_write(path, index, mode):
    params = path.params([(ROWS, 4)] * 2)
    optimizer = train_rows(path.optimizer("Adam", params, sparse=mode), 2)
    before = snapshot(optimizer)
    params[1].grad = row_gradient(params[1], [0, index])
    with pytest.raises(
        RuntimeError, match=f"parameter 1 of group 0: its gradient has index {index}, out of range"
    ):
        optimizer.step()
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "does not support sparse gradients.*sparse='lazy'"),
        ({"sparse": "lazy", "capturable": True}, "capturable"),
    ],
)
def test_refusals_name_the_option(algorithm, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        train_rows(getattr(adamite, algorithm)(parameters([(ROWS, 2)]), **arguments), 1)


def test_a_transposed_table_and_expanded_values():
    plain, turned = parameters([(ROWS, 6)]) + parameters([(ROWS, 6)])
    turned.data = turned.data.t().contiguous().t()
    optimizer = adamite.Adam([plain, turned], sparse="lazy")
    for param in (plain, turned):
        param.grad = torch.sparse_coo_tensor(
            [[4, 1]], torch.ones(()).expand(2, 6), param.shape, check_invariants=True
        )
    optimizer.step()
    torch.testing.assert_close(turned, plain)
    assert (plain != parameters([(ROWS, 6)])[0]).any(1).nonzero().flatten().tolist() == [1, 4]


@pytest.mark.parametrize("mode", ["lazy", "rowwise"])
def test_the_row_kernel_does_not_depend_on_the_thread_count(mode, restore_threads):
    def run(threads):
        torch.set_num_threads(threads)
        (param,) = parameters([(3000, 64)])
        optimizer = adamite.NAdam([param], sparse=mode)
        param.grad = row_gradient(param, [i * i % 3000 for i in range(8000)])
        optimizer.step()
        return optimizer

    assert_same_bits(run(1), run(4))


def test_a_step_allocates_for_the_rows_touched_only(path):
    (param,) = path.params([(200_000, 16)])
    optimizer = train_rows(path.optimizer("AdamW", [param], sparse="lazy", max_grad_norm=1.0), 1)
    with torch.profiler.profile(profile_memory=True) as profile:
        train_rows(optimizer, 1)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 10_000


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("libraries", [(adamite, adamite), (adamite, torch.optim), (torch.optim, adamite)])
def test_sparse_adam_is_a_drop_in(libraries, maximize):
    params = parameters([(ROWS, 4), (ROWS,)])
    first = train_rows(libraries[0].SparseAdam(params, lr=0.1, eps=1e-3, maximize=maximize), 3)
    second = libraries[1].SparseAdam(params)
    second.load_state_dict(through_a_file(first.state_dict()))
    theirs = torch.optim.SparseAdam(parameters([(ROWS, 4), (ROWS,)]), lr=0.1, eps=1e-3, maximize=maximize)
    assert_agree(train_rows(second, 3, 3), train_rows(theirs, 6))
    assert [type(state["step"]) for state in second.state.values()] == [int, int]


def test_sparse_adam_counts_in_integers_through_an_edit_and_a_failed_step():
    optimizers = [train_rows(x.SparseAdam(parameters([(ROWS, 4)])), 2) for x in (adamite, torch.optim)]
    (param,) = params_of(optimizers[0])
    for optimizer in optimizers:
        optimizer.state[params_of(optimizer)[0]]["step"] = 7

    param.grad = row_gradient(param, [ROWS])
    with pytest.raises(RuntimeError, match="out of range"):
        optimizers[0].step()
    count = optimizers[0].state[param]["step"]
    assert type(count) is int and count == 7
    assert_agree(*(train_rows(optimizer, 2, first=2) for optimizer in optimizers))


@pytest.mark.parametrize("mode", ["lazy", "rowwise"])
@pytest.mark.parametrize("width", [1, 70, 9000])
def test_rows_on_both_sides_of_a_block_boundary_are_updated_once(mode, width):
    count = 3 * (8192 // width + 1) + 1
    optimizers = [
        adamite.AdamW(parameters([(count, width)]), sparse=mode, foreach=foreach) for foreach in (None, False)
    ]
    for optimizer in optimizers:
        (param,) = params_of(optimizer)
        param.grad = row_gradient(param, [*range(count), 0, count - 1])
        optimizer.step()
    assert_agree(*optimizers)


def test_sparse_adam_refuses_a_dense_gradient():
    params = parameters()
    give_gradients(params, 0)
    with pytest.raises(RuntimeError, match="SparseAdam does not support dense gradients"):
        adamite.SparseAdam(params).step()


def test_functional_sparse_adam():
    def call(function):
        param = parameters([(ROWS, 4)])[0].detach()
        lists = (
            [param],
            [row_gradient(param, [2, 5, 2])],
            [torch.ones_like(param)],
            [torch.ones_like(param)],
            [4],
        )
        function(*lists, eps=1e-3, beta1=0.8, beta2=0.9, lr=0.1, maximize=False)
        return lists[0], *lists[2:]

    from torch.optim._functional import sparse_adam

    torch.testing.assert_close(call(adamite.functional.sparse_adam), call(sparse_adam))


def test_clipping_sums_duplicates_before_it_squares(path):
    (param,) = path.params([(ROWS, 4)])
    clipped = train_rows(path.optimizer("Adam", [param], sparse="lazy", max_grad_norm=0.1), 1)
    dense = param.grad.to_dense()
    torch.testing.assert_close(clipped.grad_norm.float(), dense.norm())
    torch.testing.assert_close(clipped.state[param]["exp_avg"], 0.1 * dense * 0.1 / dense.norm())
    assert_identical(param.grad._values(), row_gradient(param, [0, 3, 7, 3, 0])._values())
