import muon_ranks
import pytest
import ranks


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {count: ranks.start(muon_ranks, count, tmp_path_factory.mktemp("ranks")) for count in (3, 4)}


@pytest.mark.parametrize(
    ("count", "name"), [(count, x.__name__) for count, all_ in muon_ranks.SCENARIOS.items() for x in all_]
)
def test_muon_on_ranks(folders, count, name):
    ranks.assert_passed(folders[count], count, name)
