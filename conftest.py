import pytest
import torch
from hypothesis import settings

import nthgrad

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_and_doctest_names(doctest_namespace):
    torch.manual_seed(0)
    doctest_namespace.update(torch=torch, nthgrad=nthgrad)


@pytest.fixture(params=["cpu", "portable"])
def backend(request):
    with nthgrad.backend(request.param):
        yield request.param


@pytest.fixture
def set_threads():
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)
