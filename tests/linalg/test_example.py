import pytest

from examples.ground_state import by_autograd, by_perturbation_theory


def test_the_second_derivative_matches_perturbation_theory():
    assert by_autograd(0.0) == pytest.approx(-1, rel=1e-9)
    assert by_autograd(0.1) == pytest.approx(by_perturbation_theory(0.1), rel=1e-9)
