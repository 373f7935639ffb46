import pytest
import torch

from nthgrad._taylor import push


@pytest.fixture(autouse=True)
def _in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def one_pass(monkeypatch):
    """Fail where the whole function would go to nested autograd, and so hide a rule's fault."""
    monkeypatch.setattr(push, "_by_nesting", lambda *given: pytest.fail(f"nested: {given[-1]}"))
