import pytest

from tests.check.corpus.awkward import AWKWARD
from tests.check.corpus.entry import run_checker
from tests.check.corpus.faults import FAULTS

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found_and_named(name, seed):
    entry = FAULTS[name]
    report = run_checker(entry, seed)
    assert report.verdict == "fail"
    assert (report.failures[0].cause, report.failures[0].chain) == (entry.cause, entry.chain)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.thinned
def test_an_awkward_correct_operator_passes(name, seed):
    report = run_checker(AWKWARD[name], seed)
    assert report.verdict == "pass", str(report)
