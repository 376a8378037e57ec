"""The variance of the log normalising constant, from one run.

To first order, the error of a reweighting is a sum of one term for each particle: its normalised
weight minus 1/n. Terms of unrelated particles are uncorrelated, so the variance is the sum of the
squared totals of each family, in the manner of Chan and Lai (2013). A mutation that mixes badly
leaves relatives alike, and the estimate grows to match.

Families die out under resampling. When few remain, each particle founds a new one.
"""

from typing import NamedTuple

from sequince.arrays import backend
from sequince.arrays.types import Array

_FEWEST_FAMILIES = 0.025
"""The effective number of families, as a fraction of the particles, at which they restart."""


class Genealogy(NamedTuple):
    """For each particle, shape (n,), the label of its family and that family's error so far."""

    families: Array
    family_errors: Array

    @classmethod
    def start(cls, size: int, like: Array) -> "Genealogy":
        """Each of `size` particles in a family of its own, with errors in the dtype of `like`."""
        return cls(backend.arange(size, like), backend.full(size, 0.0, like))

    def reweighted(self, errors: Array) -> tuple["Genealogy", Array]:
        """The genealogy after a reweighting, and the variance that it added.

        `errors` has each particle's term: to first order, its normalised weight minus 1/n.
        """
        totals = backend.sum_by_label(self.families, errors, errors.shape[0])
        own_total = backend.namespace(errors).take(totals, self.families)
        variance = errors @ (own_total + 2 * self.family_errors)
        return Genealogy(self.families, self.family_errors + own_total), variance

    def resampled(
        self, ancestors: Array, *, restart: bool = False, fewest: float | None = None
    ) -> "Genealogy":
        """That of the offspring. It starts again on request, or below the `fewest` families."""
        xp, size = backend.namespace(ancestors), ancestors.shape[0]
        fresh = Genealogy.start(size, self.family_errors)
        if restart:
            return fresh
        kept = [backend.take_rows(array, ancestors) for array in self]
        shares = backend.sum_by_label(kept[0], fresh.family_errors + 1 / size, size)
        are_few = (shares @ shares) * (fewest or _FEWEST_FAMILIES * size) > 1
        return Genealogy(*(xp.where(are_few, *pair) for pair in zip(fresh, kept, strict=True)))
