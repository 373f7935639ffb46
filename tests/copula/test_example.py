from examples.learned_copula import TRUTH, fit, score
from nthgrad.copula import sample


def test_training_closes_most_of_the_gap_to_the_truth():
    training, held_out = sample(TRUTH, 2, 800, seed=1).double().chunk(2)
    before, after = (score(fit(training, steps), held_out) for steps in (0, 40))
    best = score(TRUTH, held_out)
    assert best - after < min(0.05, (best - before) / 4)
