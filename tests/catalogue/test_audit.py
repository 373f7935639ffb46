"""A seeded slice of the audit. `make audit` runs the whole."""

import random
from contextlib import nullcontext

import pytest

from tests.catalogue import derivatives, samples
from tests.catalogue.audit import audit

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", random.Random(0).sample(sorted(samples.ENTRIES), 24)[-12:])
@pytest.mark.thinned
def test_an_entry(name):
    assert audit(name, 1)[1] == {}


def test_the_audit_finds_a_fault_of_pytorchs():
    found = derivatives.findings("nn.functional.layer_norm", 1, False, nullcontext)[1]
    assert any(text.startswith("gives") for wrong in found.values() for text in wrong.values())
