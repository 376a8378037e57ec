"""How far a chain can be trusted: burn-in, autocorrelation time and stuck walkers.

The autocorrelation time τ is Geyer's (1992) initial monotone sum of autocovariances. They are taken
about the mean of all walkers, so walkers that stay apart lengthen τ instead of hiding. A long chain
is first averaged in blocks of b sweeps, which keeps τ × variance / b and makes the estimate cheap.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ensemble.arrays import on_host
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from sequince.statistics.autocorrelation import summed_autocovariance

TIMES_NEEDED = 50
"""A chain shorter than this many autocorrelation times tends to underestimate τ."""
TOO_SHORT = "The run is too short to trust"

_MOST_WALKERS = 128
_BLOCKS_IN_ALL = 2**14
_COORDINATES_AT_ONCE = 16
_CHECKS_FOR_MOVEMENT = 100
_MOST_GROWTH = 1e4


@dataclass(frozen=True, eq=False, repr=False)
class Diagnostics:
    """How far a chain can be trusted, as `diagnose` finds it. Times are in recorded sweeps.

    Attributes:
        burn_in: The first sweeps, which the other figures leave out.
        autocorrelation_time: Shape (d,). The sweeps that a walker needs to forget a coordinate.
        effective_sample_size: Shape (d,). How many independent draws would give as precise a mean.
        stuck_walkers: The IDs of walkers that hardly move, or that end at zero density.
        warnings: A sentence for each reason to doubt the chain.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> independent = np.random.default_rng(0).normal(size=(400, 16, 2))
        >>> ensemble.diagnose(independent).warnings
        ()
    """

    burn_in: int
    autocorrelation_time: HostArray
    effective_sample_size: HostArray
    stuck_walkers: HostArray
    warnings: tuple[str, ...]

    @property
    def problems(self) -> tuple[str, ...]:
        """Another name for `warnings`."""
        return self.warnings

    def _headline(self) -> str:
        figures = f"burn-in {self.burn_in}, least ESS {self.effective_sample_size.min():.0f}"
        return figures + (", see .warnings" if self.warnings else "")

    def __repr__(self) -> str:
        return f"Diagnostics({self._headline()})"


def autocorrelation_time(chain: ArrayLike) -> float | HostArray:
    """The integrated autocorrelation time of a whole series, by Geyer's (1992) estimator.

    Args:
        chain: Shape (sweep,), (sweep, walker) or (sweep, walker, d).

    Returns:
        The time in rows: a float, or for three axes an array of shape (d,). It is inf for values
        that never change.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> draws = np.random.default_rng(0).normal(size=4000)
        >>> round(ensemble.autocorrelation_time(np.repeat(draws, 3)))
        3
    """
    values = on_host(chain, "chain")
    if not 1 <= values.ndim <= 3 or 0 in values.shape or not np.isfinite(values).all():
        raise ArgumentError(
            "chain must be finite, with shape (sweep,), (sweep, walker) or (sweep, walker, "
            f"coordinate); got shape {values.shape}."
        )
    times = _times(values.reshape(*values.shape, *[1] * (3 - values.ndim)))
    return times if values.ndim == 3 else float(times[0])


def _some_walkers(positions: HostArray) -> HostArray:
    """Evenly spaced walkers, among them the one that keeps farthest from the rest."""
    stride = -(-positions.shape[1] // _MOST_WALKERS)
    if stride == 1:
        return positions
    # One walker trapped in a far mode can outweigh thousands in the bulk.
    means = positions[:: -(-len(positions) // 4)].mean(axis=0, dtype=float).T.copy()
    offsets = np.abs(means - means.mean(axis=1, keepdims=True))
    scores = offsets / (offsets.mean(axis=1, keepdims=True) + np.finfo(float).tiny)
    return positions[:, int(scores.max(axis=0).argmax()) % stride :: stride]


# The walkers of an improper density overflow. Its times are then inf.
@np.errstate(over="ignore", invalid="ignore")
def _times(positions: HostArray) -> HostArray:
    if len(positions) < 4:
        return np.full(positions.shape[2], np.inf)
    cuts = range(_COORDINATES_AT_ONCE, positions.shape[2], _COORDINATES_AT_ONCE)
    return np.concatenate([*map(_times_of_few, np.split(_some_walkers(positions), cuts, axis=2))])


def _times_of_few(chosen: HostArray) -> HostArray:
    nsweeps, _, ndim = chosen.shape
    length = max(1, nsweeps * chosen.shape[1] // _BLOCKS_IN_ALL)
    chosen = chosen[nsweeps % length :]
    # Offsets from a point of the chain, in units of its spread, neither cancel nor overflow.
    origin = chosen[-1, 0].astype(float)
    blocks = _offsets(chosen.reshape(-1, length, *chosen.shape[1:]).mean(1, dtype=float), origin)
    points = _offsets(chosen[:: max(1, length // 2)], origin)
    spread = np.abs(points).max(axis=(1, 2), keepdims=True)
    spread[spread == 0] = 1
    mean = blocks.mean(axis=(1, 2), keepdims=True)
    variance = np.square((points - mean) / spread).mean(axis=(1, 2))
    total = summed_autocovariance((blocks - mean) / spread)
    varies = (chosen[-1] != chosen[0]).any(axis=0) | (blocks != blocks[..., :1]).any(axis=(1, 2))
    varies &= (variance > 0) & np.isfinite(total)
    return np.divide(length * total, variance, out=np.full(ndim, np.inf), where=varies)


def _offsets(positions: HostArray, origin: HostArray) -> HostArray:
    """With axes (coordinate, walker, sweep), since NumPy is slow along a short last axis."""
    offsets = np.array(positions.T, float, order="C")
    offsets -= origin[:, None, None]
    return offsets


def diagnose(chain: object) -> Diagnostics:
    """Find a chain's burn-in, autocorrelation times and stuck walkers.

    Args:
        chain: What `sample` or `read_chain` returned, or positions of shape (sweep, walker, d).
            Without log densities, the burn-in is the first half.

    Returns:
        The figures, and a sentence for each reason to doubt the chain. No warning is issued.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> chain = ensemble.sample(ensemble.initialize(0, logdensity, start), 20)
        >>> ensemble.diagnose(chain).warnings[0][:29]
        'The run is too short to trust'
    """
    positions = on_host(getattr(chain, "positions", chain), "chain")
    if positions.ndim != 3 or 0 in positions.shape[1:] or not np.isfinite(positions[-1:]).all():
        raise ArgumentError(
            "chain must hold finite positions of shape (sweep, walker, coordinate); "
            f"got shape {positions.shape}."
        )
    nsweeps, nwalkers, _ = positions.shape
    ids = on_host(getattr(chain, "walker_ids", range(nwalkers)), "walker_ids").astype(np.int64)
    late = positions[nsweeps // 2 :]
    times, stuck, burn_in = _times(late), _stuck(late), nsweeps // 2
    runaway = _runaway(late)
    times[runaway] = np.inf
    longest, trapped, thin = times.max(), np.zeros_like(stuck), getattr(chain, "thin", 1)
    if hasattr(chain, "logdensities") and nsweeps:
        logdensities = on_host(chain.logdensities, "logdensities")
        stuck |= logdensities[-1] == -np.inf
        # One that is as high as the rest is held by a narrow mode, and not by a poor start.
        trapped = stuck & (logdensities[-1] > np.median(logdensities[-1]))
        # An island may be as high as the bulk, and then the log densities do not show it.
        settled = max(_settling_time(logdensities), getattr(chain, "last_fetch", 0) / thin)
        burn_in = int(min(burn_in, settled + 5 * longest))
        # Walkers can linger in a spike at a boundary, which hardly shows in their coordinates.
        (level_time,) = _times(logdensities[nsweeps // 2 :, :, None])
        longest = max(longest, level_time) if level_time < np.inf else longest
    kept = nsweeps - burn_in
    doubts = []
    if runaway.any():
        doubts.append(
            f"The walkers have not stopped spreading or shrinking in coordinates "
            f"{np.flatnonzero(runaway).tolist()}. The density may be improper: check that it "
            "depends on them, and has a finite integral. Declare an angle with periodic=."
        )
    elif not kept >= TIMES_NEEDED * longest and (
        apart := _walkers_apart(late, stuck & ~trapped, int(times.argmax()))
    ):
        doubts.append(
            f"The walkers are split between separate modes: {apart} of {nwalkers} keep apart from "
            "the rest, and too seldom cross for the modes to get their right shares. Use "
            "ensemble.temper."
        )
    elif not kept >= TIMES_NEEDED * longest:
        # A short chain underestimates its time, so the advice allows for twice that.
        needed = round_up((burn_in + 2 * TIMES_NEEDED * min(longest, max(nsweeps, 10))) * thin)
        advice = f"Pass nsweeps={needed}." if hasattr(chain, "thin") else f"Record {needed} sweeps."
        doubts.append(
            f"{TOO_SHORT}: {kept} recorded sweeps follow burn-in, and the "
            f"autocorrelation time is at least {longest:.3g}. They should be "
            f"{TIMES_NEEDED} times that. {advice}"
        )
    if stuck.any():
        remedy = "Start them where the density is higher."
        remedy = "They may be in a narrow mode: use ensemble.temper." if trapped.any() else remedy
        doubts.append(
            f"{stuck.sum()} of {nwalkers} walkers are stuck (IDs {ids[stuck][:10].tolist()}), "
            f"which biases the samples. {remedy}"
        )
    sizes = kept * nwalkers / np.maximum(times, 1)
    return Diagnostics(burn_in, times, sizes, ids[stuck], tuple(doubts))


def round_up(count: float) -> int:
    """To two significant digits."""
    unit = 10 ** max(len(str(int(count))) - 2, 0)
    return int(-(-count // unit) * unit)


def tail_sample_size(positions: ArrayLike, burn_in: int) -> HostArray:
    """For each coordinate, the lesser effective size of its 5% and 95% quantiles.

    That of a quantile is that of the indicator of being beyond it (Vehtari and others, 2021).
    """
    kept = on_host(positions, "positions")[burn_in:]
    some = _some_walkers(kept)
    lower, upper = np.quantile(some[:: max(1, len(some) // 512)], [0.05, 0.95], axis=(0, 1))
    times = np.maximum(_times(some <= lower), _times(some >= upper))
    return kept[..., 0].size / np.maximum(times, 1)


def _settling_time(logdensities: HostArray) -> int:
    """The sweep by which the lowest, mean and highest log density have each met their late level.

    The lowest waits for stragglers, and the mean for a tight start to spread out.
    """
    stride = -(-len(logdensities) // 256)
    rows = logdensities[::stride]
    with np.errstate(over="ignore"):
        traces = np.stack([rows.min(axis=1), rows.mean(axis=1), rows.max(axis=1)], axis=1)
    traces = np.maximum(traces, -1e290)
    sides = np.sign(traces - np.median(traces[len(traces) // 2 :], axis=0))
    crossed = sides * sides[0] <= 0
    return stride * int(np.where(crossed.any(axis=0), crossed.argmax(axis=0), len(rows)).max())


@np.errstate(all="ignore")
def _runaway(positions: HostArray) -> HostArray:
    """Coordinates whose spread changes by orders of magnitude. An exponential trend leaves only a
    few sweeps that count, which looks like a short autocorrelation time."""
    if not len(positions):
        return np.zeros(positions.shape[2], bool)
    first, last = np.ptp(positions[[0, -1]].transpose(0, 2, 1).copy(), axis=2)
    return (last > _MOST_GROWTH * first) | (first > _MOST_GROWTH * last) | np.isinf(last)


@np.errstate(all="ignore")
def _walkers_apart(positions: HostArray, stuck: HostArray, slowest: int) -> int:
    """How many walkers are across an empty valley from most, or 0."""
    if len(positions) < _CHECKS_FOR_MOVEMENT or (~stuck).sum() < 2:
        return 0
    rows = positions[:: len(positions) // _CHECKS_FOR_MOVEMENT]
    offsets = rows.compress(~stuck, axis=1).astype(float, copy=False)
    offsets -= offsets.mean(axis=(0, 1))
    offsets /= np.maximum(offsets.max(axis=(0, 1)), -offsets.min(axis=(0, 1)))
    if not np.isfinite(offsets).all():
        return 0
    # Fisher's discriminant: the direction in which walkers differ most, for the spread along it.
    some = _some_walkers(offsets)
    variances, axes = np.linalg.eigh(np.tensordot(some, some, ((0, 1), (0, 1))))
    whiten = axes / np.sqrt(np.maximum(variances, 1e-14 * variances[-1]))
    heights = offsets @ (whiten @ np.linalg.svd(some.mean(axis=0) @ whiten, False)[2][0])
    return _across_a_valley(heights) or _across_a_valley(offsets[..., slowest])


def _across_a_valley(heights: HostArray) -> int:
    homes = np.sort(np.quantile(heights, 0.5, axis=0, method="lower"))
    below = int(np.diff(homes).argmax()) + 1
    marks, gap = np.linspace(homes[below - 1], homes[below], 3), homes[below] - homes[below - 1]
    lower, valley, upper = ((abs(heights - mark) < gap / 6).sum() for mark in marks)
    if not valley + 5 < min(lower, upper) / 4:
        return 0
    # Walkers that have had no time to move are apart too, but they remember where they were, and
    # do not stand in tight groups.
    is_high, fewer = heights > marks[1], min(below, len(homes) - below)
    local = heights - np.where(is_high, heights[is_high].mean(), heights[~is_high].mean())
    own, lag = local - local.mean(axis=0), len(heights) // 20
    memory = np.median(
        np.nan_to_num((own[lag:] * own[:-lag]).mean(axis=0) / own.var(axis=0), nan=1)
    )
    return fewer if memory < 0.4 or (fewer > 2 and gap > 6 * local.std()) else 0


def _stuck(positions: HostArray) -> HostArray:
    """Walkers that moved at most a twentieth as often as the median one, or never."""
    rows = positions[:: max(1, len(positions) // _CHECKS_FOR_MOVEMENT)]
    moves = (rows[1:, :, 0] != rows[:-1, :, 0]).sum(axis=0)
    # The first coordinate clears most walkers at a tenth of the cost.
    doubtful = moves < len(rows) / 20
    moves[doubtful] = (rows[1:, doubtful] != rows[:-1, doubtful]).any(axis=2).sum(axis=0)
    typical = np.median(moves)
    # When few move, a walker can stand still by chance, and the run is reported as too short.
    if typical >= 20:
        return moves <= typical / 20
    return (moves == 0) & (typical == 0 and len(rows) >= _CHECKS_FOR_MOVEMENT // 2)
