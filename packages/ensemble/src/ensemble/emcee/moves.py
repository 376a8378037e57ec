"""Moves under emcee's names and arguments, and making a mixture of whatever a script passes."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ensemble import moves
from ensemble.arrays import Array
from sequince.arrays.arguments import choose, require_between
from sequince.errors import ArgumentError

__all__ = [
    "DEMove",
    "DESnookerMove",
    "GaussianMove",
    "KDEMove",
    "MHMove",
    "RedBlueMove",
    "StretchMove",
    "WalkMove",
]


class RedBlueMove:
    """The base of a move that builds on other walkers. Write `get_proposal`.

    Args:
        nsplits: The number of groups.
        randomize_split: Ignored: groups are always drawn anew.
        live_dangerously: Allow fewer than two walkers for each dimension.
    """

    def __init__(
        self, nsplits: int = 2, randomize_split: bool = True, live_dangerously: bool = False
    ) -> None:
        self.nsplits, self.live_dangerously = nsplits, live_dangerously

    def setup(self, coords: Array) -> None:
        """Called with all the walkers before each group's proposals."""

    def get_proposal(
        self, sample: Array, complement: list[Array], random: np.random.RandomState
    ) -> tuple[Array, Array]:
        """Proposals for the group `sample`, given the other groups, and log Hastings terms."""
        raise NotImplementedError(f"{type(self).__name__} must define get_proposal.")


class StretchMove(RedBlueMove):
    """`ensemble.StretchMove`, with `a` for its scale."""

    def __init__(self, a: float = 2.0, **options: Any) -> None:
        super().__init__(**options)
        self.a = a


class DEMove(RedBlueMove):
    """`ensemble.DEMove`."""

    def __init__(self, sigma: float = 1e-5, gamma0: float | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.sigma, self.gamma0 = sigma, gamma0


class DESnookerMove(RedBlueMove):
    """`ensemble.DESnookerMove`, with `gammas` for its scale. It always has four groups."""

    def __init__(self, gammas: float = 1.7, **options: Any) -> None:
        super().__init__(**options)
        self.gammas, self.nsplits = gammas, 4


class WalkMove(RedBlueMove):
    """A Gaussian step with the covariance of `s` other walkers, by default all of them."""

    def __init__(self, s: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.s = s

    def get_proposal(
        self, sample: Array, complement: list[Array], random: np.random.RandomState
    ) -> tuple[Array, Array]:
        others = np.vstack(complement)
        weights = random.standard_normal((len(sample), len(others)))
        chosen = random.random(weights.shape).argsort(axis=1) < (self.s or len(others))
        weights = chosen * (weights - weights.mean(axis=1, keepdims=True, where=chosen))
        steps = weights @ (others - others[0]) / np.sqrt(chosen[0].sum() - 1)
        return sample + steps, np.zeros(len(sample))


class KDEMove(RedBlueMove):
    """An independent draw from `scipy.stats.gaussian_kde(others, bw_method)`."""

    def __init__(self, bw_method: Any = None, **options: Any) -> None:
        super().__init__(**options)
        self.bw_method = bw_method

    def get_proposal(
        self, sample: Array, complement: list[Array], random: np.random.RandomState
    ) -> tuple[Array, Array]:
        from scipy.stats import gaussian_kde

        estimate = gaussian_kde(np.vstack(complement).T, self.bw_method)
        columns = estimate.resample(len(sample), seed=random)
        backward, forward = np.split(estimate.logpdf(np.hstack([sample.T, columns])), 2)
        return columns.T, backward - forward


class MHMove:
    """A move in which each walker is on its own.

    Args:
        proposal_function: Maps a group's walkers and a `RandomState` to proposals and log Hastings
            terms.
        ndim: If given, the only number of coordinates that the move accepts.
    """

    def __init__(self, proposal_function: Callable[..., Any], ndim: int | None = None) -> None:
        self.get_proposal, self.ndim = proposal_function, ndim


class GaussianMove(MHMove):
    """A Gaussian random walk.

    Args:
        cov: One variance, one for each coordinate, or a covariance matrix.
        mode: "vector" steps in all coordinates, "random" in any one, "sequential" in each in turn.
        factor: Each step is scaled by a log-uniform number from 1/`factor` to `factor`.
    """

    def __init__(self, cov: Any, mode: str = "vector", factor: float | None = None) -> None:
        self._cov, self._mode, self._turn = np.asarray(cov, float), mode, 0
        modes = ["vector"] if self._cov.ndim == 2 else ["vector", "random", "sequential"]
        choose("mode", mode, dict.fromkeys(modes))
        factor = 1 if factor is None else require_between("factor", factor, 1, closed=True)
        self._reach = np.log(factor)
        if self._cov.ndim > 2 or len(set(self._cov.shape)) > 1:
            raise ArgumentError(f"cov must be a number, a vector or a square matrix; got {cov!r}.")
        super().__init__(self._step, len(self._cov) if self._cov.ndim else None)

    def _step(self, walkers: Array, random: np.random.RandomState) -> tuple[Array, Array]:
        size, ndim = walkers.shape
        if self._cov.ndim == 2:
            steps = random.multivariate_normal(np.zeros(ndim), self._cov, size)
        else:
            steps = np.sqrt(self._cov) * random.standard_normal((size, ndim))
        if self._mode != "vector":
            axes = random.randint(ndim, size=size) if self._mode == "random" else self._turn % ndim
            steps, self._turn = steps * np.eye(ndim)[axes], self._turn + 1
        scales = np.exp(self._reach * random.uniform(-1, 1, (size, 1)))
        return walkers + scales * steps, np.zeros(size)


class _ByGetProposal(moves.CustomMove):
    """Runs any move that has `get_proposal`: one of those above, of emcee's, or of a script's."""

    def __init__(self, move: Any) -> None:
        self._move = move

    def propose(
        self, rng: np.random.Generator, walkers: Array, others: Array
    ) -> tuple[Array, Array]:
        random, move = np.random.RandomState(rng.bit_generator), self._move
        if not hasattr(move, "nsplits"):
            return tuple(move.get_proposal(walkers, random))
        move.setup(np.vstack([walkers, others]))
        return tuple(move.get_proposal(walkers, np.array_split(others, move.nsplits - 1), random))


_WITH_KERNELS: dict[str, Callable[[Any], moves.Move]] = {
    "StretchMove": lambda move: moves.StretchMove(scale=move.a),
    "DEMove": lambda move: moves.DEMove(gamma0=move.gamma0, sigma=move.sigma),
    "DESnookerMove": lambda move: moves.DESnookerMove(scale=move.gammas),
}


def _as_move(move: Any, ndim: int) -> moves.Move:
    if isinstance(move, moves.Move):
        return move
    if not hasattr(move, "get_proposal"):
        raise ArgumentError(
            f"moves takes ensemble's moves, and those of emcee's kind that have get_proposal; "
            f"got {move!r}."
        )
    if getattr(move, "ndim", None) not in (None, ndim):
        raise ArgumentError(f"{move!r} is for {move.ndim} coordinates; the sampler has {ndim}.")
    # A subclass has a kernel if it inherits its proposal from one of the three.
    kinds = (kind for kind in type(move).__mro__ if "get_proposal" in vars(kind) or _is_known(kind))
    owner = next(kinds, object)
    own = _WITH_KERNELS[owner.__name__](move) if _is_known(owner) else _ByGetProposal(move)
    vars(own)["num_groups"] = groups = getattr(move, "nsplits", 2)
    if getattr(move, "live_dangerously", True):
        fewest = 4 if isinstance(own, moves.DEMove) else groups
        vars(own)["min_walkers"] = lambda _ndim: fewest
    return own


def _is_known(kind: type) -> bool:
    return kind.__name__ in _WITH_KERNELS and kind.__module__.startswith((__name__, "emcee."))


def as_mixture(given: Any, ndim: int) -> moves.MoveMixture:
    """From a move, a list of moves, or a list of pairs of a move and its weight."""
    if isinstance(given, moves.MoveMixture):
        return given
    entries = given if isinstance(given, Iterable) else [given]
    pairs = [entry if isinstance(entry, tuple | list) else (entry, 1) for entry in entries]
    return moves.MoveMixture([_as_move(move, ndim) for move, _ in pairs], [w for _, w in pairs])
