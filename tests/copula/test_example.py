from examples.learned_copula import TRUTH, fit, score
from nthgrad.copula import sample


def test_training_closes_most_of_the_gap_to_the_truth():
    training, held_out = sample(TRUTH, 2, 4000, seed=1).double().split([1000, 3000])
    before, after = (score(fit(training, steps), held_out) for steps in (0, 20))
    best = score(TRUTH, held_out)
    assert best - after < (best - before) / 2
