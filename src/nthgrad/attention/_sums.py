"""The scalars whose gradients are all the derivatives of softmax attention:

    T = Σ_ij exp(F₀)_ij · polynomial(F₁, F₂, …)_ij

over queries i and keys j. Each *factor* F is a matrix that is too large to store, and a sum of
*terms*: products a bᵀ of two operands, or single operands that broadcast. F₀ holds the scores.

Perturbing the operands gives another such T, with one new factor for each old one that moves. So a
derivative of any order is one pass over the matrix, tile by tile.
"""

from collections.abc import Collection
from typing import NamedTuple

# Places among the operands: of a row's and a column's vectors, or of a single operand.
Term = tuple[int, ...]
Monomial = tuple[int, ...]  # The places of distinct factors, never 0.


class Sum(NamedTuple):
    """Operands have four axes, the first two being the batch and the heads.

    A boolean term of F₀ hides its False entries. A product of int32 operands is dropout's mask,
    and so is a uint8 operand, which has a bit for each entry.
    """

    factors: tuple[tuple[Term, ...], ...]
    monomials: tuple[Monomial, ...]
    is_causal: bool
    dropout: float

    def along(self, moved: Collection[int], count: int) -> "Sum":
        """Return the derivative along perturbations of some of the `count` operands.

        The perturbations are new operands, which follow the old in the order of `moved`.
        """
        delta = {place: number for number, place in enumerate(moved, count)}
        factors, changes = [*self.factors], {}
        for place, terms in enumerate(self.factors):
            if change := [
                (*term[:side], delta[operand], *term[side + 1 :])
                for term in terms
                for side, operand in enumerate(term)
                if operand in delta
            ]:
                changes[place] = len(factors)
                factors.append((*change,))
        # The product rule. The exponential stays, and brings down its factor's change.
        monomials = [
            (*(other for other in monomial if other != factor), changes[factor])
            for monomial in self.monomials
            for factor in (0, *monomial)
            if factor in changes
        ]
        return self._replace(factors=(*factors,), monomials=(*monomials,))

    def slope(self, factor: int) -> list[Monomial]:
        """Return the monomials of ∂T / ∂F, less the exponential."""
        return [
            (*(other for other in monomial if other != factor),)
            for monomial in self.monomials
            if factor in (0, *monomial)
        ]
