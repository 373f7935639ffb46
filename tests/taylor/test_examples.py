import pytest
import torch

from examples import clamped_plate, helium

pytestmark = pytest.mark.usefixtures("one_pass")


def test_the_plate_nears_its_known_deflection():
    torch.set_default_dtype(torch.float32)
    *_, centre = clamped_plate.train(clamped_plate.Plate(), 150)
    assert centre == pytest.approx(clamped_plate.CENTRE, rel=0.1)


def test_helium_gets_below_hartree_fock():
    torch.set_default_dtype(torch.float32)
    energies = [*helium.train(helium.LogWavefunction(), 60, 512)]
    assert helium.EXACT - 0.01 < sum(energies[-20:]) / 20 < helium.HARTREE_FOCK - 0.02
