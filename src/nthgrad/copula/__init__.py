"""Archimedean copulas with learnable generators."""

from nthgrad.copula._copula import Copula, sample
from nthgrad.copula._generators import DiracPhi, MixExpPhi
from nthgrad.copula._inverse import PhiInv

__all__ = ["Copula", "DiracPhi", "MixExpPhi", "PhiInv", "sample"]
