"""How `benchmarks/gpu/instructions.py` finds its way through machine code."""

import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists only for Linux")

LISTING = """\
@P0 EXIT ;
@P1 BRA `(.L_x_1) ;
BRA !P2, `(.L_x_0) ;
CALL.REL.NOINC `(slow) ;
.L_x_0:
@P3 FMUL R0, R0, R1 ;
STG.E.128 desc[UR8][R2.64], R4 ;
STG.E.ENL2.256 desc[UR8][R6.64], R8, R12 ;
EXIT ;
.L_x_1:
@P4 STG.E.U16 desc[UR8][R2.64], R4 ;
EXIT ;""".splitlines()


@pytest.fixture
def common_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.gpu.instructions import common_path

    return common_path


def test_it_counts_all_that_is_issued_on_the_way_through_the_wide_stores(common_path):
    assert common_path(LISTING, 48) == LISTING[:3] + LISTING[5:9]


@pytest.mark.parametrize(
    ("listing", "stored_bytes"),
    [(LISTING, 32), (LISTING, 64), (LISTING[:2] + LISTING[3:], 48), (["BRX R2 -0x10 ;", *LISTING], 48)],
    ids=["fewer bytes", "more bytes", "a call on every way", "a computed jump"],
)
def test_it_raises_if_there_is_no_such_way(common_path, listing, stored_bytes):
    with pytest.raises(RuntimeError, match=r"no way to its exit|Cannot follow"):
        common_path(listing, stored_bytes)
