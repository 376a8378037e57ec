"""The likelihood, as a function of coordinates in which the prior is a standard normal."""

import math
from typing import Any, NamedTuple

import numpy as np

from ensemble.arrays import Array
from ensemble.evaluation.evaluators import Evaluator
from ensemble.warm_up import OUTSIDE
from sequince.arrays.backend import to_numpy
from sequince.arrays.types import HostArray
from sequince.kernels import Backend, read_only
from sequince.model.constraints import Share
from sequince.model.densities import check_log_values
from sequince.model.priors import Prior

BATCH = 4096
"""The most points that a search asks for at once, since a vectorized likelihood's memory grows."""


class Model(NamedTuple):
    """What a result needs besides its round. Earlier files lack the fields that have defaults."""

    names: tuple[str, ...]
    blob_shape: tuple[int, ...] | None = None
    share: tuple[float, float] = (0.0, 0.0)
    annotations: dict[str, Any] | None = None


class Likelihood:
    """It gives each point a *blob*: its log likelihood, its parameters, and then the user's own
    blob as a flat row. Walkers carry theirs, so that nothing is computed twice."""

    def __init__(self, evaluator: Evaluator, prior: Prior, device: Backend) -> None:
        self.evaluator, self.prior, self.device = evaluator, prior, device
        self.blob_shape: tuple[int, ...] | None = None
        self.num_calls, self.share = 0, Share()
        self.columns = slice(1, 1 + len(prior.names))
        """Where the parameters are in a blob."""

    @property
    def model(self) -> "Model":
        prior = self.prior
        return Model(prior.names, self.blob_shape, self.share[:2], prior.annotations)

    def __call__(self, points: HostArray) -> HostArray:
        """The blobs of host points, shape (n, d), on the host."""
        with self.device.active():
            if self.evaluator.density.has_blobs and self.blob_shape is None:
                self._find_blob_shape(points)
            width = self.columns.stop + math.prod(
                [0] if self.blob_shape is None else self.blob_shape
            )
            blobs = self.device.empty((len(points), width), float)
            for start in range(0, len(points), BATCH):
                rows = slice(start, start + BATCH)
                self.fill(self.device.asarray(points[rows]), blobs[rows])
            return to_numpy(blobs)

    def fill(self, points: Array, blobs: Array) -> None:
        """Write the blobs of `points`. Both are on the device, which is active."""
        parameters, constraint = self.prior.from_normal(points), self.prior.constraint
        if constraint is None:
            self._fill(parameters, blobs)
            return
        blobs[...] = np.nan
        blobs[:, 0], blobs[:, self.columns] = -np.inf, parameters
        if len(rows := np.flatnonzero(constraint(to_numpy(parameters)))):
            allowed = blobs[rows := self.device.asarray(rows)]
            self._fill(parameters[rows], allowed)
            blobs[rows] = allowed

    def _fill(self, parameters: Array, blobs: Array) -> None:
        own = slice(self.columns.stop, None)
        values = blobs[:, 0].copy()
        # An entry that a batched likelihood forgets to fill is then an error.
        values[...] = np.nan
        self.evaluator.prepare(0, read_only(parameters.copy()), values, blobs[:, own])()
        check_log_values(values, parameters, "log_likelihood")
        values[values < OUTSIDE] = -np.inf
        blobs[:, 0], blobs[:, self.columns] = values, parameters
        self.num_calls += len(parameters)

    def _find_blob_shape(self, points: HostArray) -> None:
        """A point of zero likelihood may have no blob, so this may have to wait for later ones."""
        parameters, allows = self.prior.from_normal(points), self.prior.constraint
        for row in (parameters if allows is None else parameters[allows(parameters)])[:, None]:
            point = self.device.asarray(row) if self.evaluator.is_vectorized else row
            self.num_calls += 1
            if (blobs := self.evaluator.start(point).blobs) is not None:
                self.blob_shape = blobs.shape[1:]
                return


def log_density(points: HostArray, blobs: HostArray) -> HostArray:
    """That of the posterior in these coordinates, up to a constant."""
    return blobs[..., 0] - np.einsum("...i,...i", points, points) / 2
