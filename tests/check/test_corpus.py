import pytest

from benchmarks.checker import run_ours
from benchmarks.corpus.awkward import AWKWARD
from benchmarks.corpus.faults import FAULTS

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found_and_named(name, seed):
    entry = FAULTS[name]
    report = run_ours(entry, seed)
    assert report.verdict == "fail"
    assert (report.failures[0].cause, report.failures[0].chain) == (entry.cause, entry.chain)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_correct_operator_passes(name, seed):
    report = run_ours(AWKWARD[name], seed)
    assert report.verdict == "pass", str(report)
