import pytest

from nthgrad.sampling._family import sample
from tests.fuzz.trials import SUBJECTS, trial


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("subject", SUBJECTS)
def test_kernels_agree_with_the_portable_back_end(subject, seed):
    trial(subject, seed)


def test_a_wrong_kernel_is_caught(monkeypatch):
    kernel = sample._kernels["cpu"]
    monkeypatch.setitem(sample._kernels, "cpu", lambda *call: [1.02 * t for t in kernel(*call)])
    with pytest.raises(AssertionError, match="not close"):  # noqa: PT012
        for seed in range(12):
            trial("sampling", seed)
