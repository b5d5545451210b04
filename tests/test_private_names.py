"""Each private name that dilconv takes from torch is still there, even those it seldom needs."""

import pytest

from dilconv._runtime import private


@pytest.mark.parametrize("name", private.NAMES)
def test_name_resolves(name):
    assert getattr(private, name) is not None
