"""A short run of the seeded fault test. `scripts/soak` makes the long one."""

import pytest

from rig.faults import FaultTest


@pytest.mark.parametrize("encrypt", [False, True])
def test_nothing_is_lost_whatever_fails(world, encrypt):
    test = FaultTest(world, seed=1, messages=1500, encrypt=encrypt)
    figures = test.run(faults=len(test.kinds))

    assert (figures.lost, figures.leaked, figures.findings) == ([], [], [])
    assert set(figures.faults.values()) == {1}
    assert figures.stored > 1400 and figures.dead >= 15 and figures.erased >= 9
