import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
import two_ranks
from helpers import assert_identical

import adamite

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return ranks.start(two_ranks, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", [function.__name__ for function in two_ranks.SCENARIOS])
def test_on_two_ranks(folder, name):
    ranks.assert_passed(folder, 2, name)


@pytest.mark.parametrize("saver", [adamite, torch.optim], ids=["adamite", "torch"])
def test_what_two_ranks_saved_resumes_on_one(folder, algorithm, saver):
    model = two_ranks.network()
    optimizer = getattr(adamite, algorithm)(model.parameters())
    two_ranks.load(model, optimizer, folder / f"{algorithm}-{saver.__name__}")
    resumed = two_ranks.fit(model, optimizer, range(3, 7), ranks=(0, 1))
    torch.testing.assert_close(resumed, two_ranks.unsharded_torch(algorithm))


def test_sharded_master_weights_resume_on_one_rank(folder):
    model = two_ranks.network(torch.bfloat16)
    optimizer = adamite.AdamW(model.parameters(), amsgrad=True, master_weights=True)
    two_ranks.load(model, optimizer, folder / "precision-0")
    assert optimizer.state[model[0].weight]["step"] == 3
    assert optimizer.state[model[0].weight]["master_remainder"].count_nonzero() > 30


def test_sharded_packed_moments_resume_exactly_on_one_rank(folder):
    model = two_ranks.network(torch.bfloat16)
    optimizer = adamite.AdamW(model.parameters(), **two_ranks.PACKED)
    two_ranks.load(model, optimizer, folder / "packed")
    resumed = two_ranks.fit_to_given_gradients(model, optimizer, range(3, 7))
    assert_identical(resumed, two_ranks.unsharded_packed())


def test_packed_moments_that_a_partial_load_leaves_out_are_refused(folder):
    model, planner = two_ranks.network(torch.bfloat16), dcp.DefaultLoadPlanner(allow_partial_load=True)
    with pytest.raises(ValueError, match="its moments were not"):
        two_ranks.load(model, adamite.AdamW(model.parameters()), folder / "packed", planner=planner)
