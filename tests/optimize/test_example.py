import pytest

from examples import deep_equilibrium


@pytest.mark.slow
def test_the_equilibrium_layer_learns_the_spirals():
    assert deep_equilibrium.accuracy(deep_equilibrium.train(150)) > 0.9
