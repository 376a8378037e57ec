"""Where a call of `sample` has got to."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from sequince.arrays.types import HostArray
from sequince.model.transforms import Transform
from sequince.proposals.mean_field import Peak
from sequince.proposals.mixture import Mixture
from sequince.smc import SMCResult
from sequince_ns.gradients.annealing import Schedule
from sequince_ns.gradients.references import Reference
from sequince_ns.integration.parts import Fit, Part, Proposal
from sequince_ns.integration.rounds import Round, Rounds
from sequince_ns.likelihood import Sample
from sequince_ns.proposal.bends import Bend
from sequince_ns.proposal.distribution import ImportanceProposal
from sequince_ns.proposal.fitting import Clusters


@dataclass(frozen=True, eq=False)
class State:
    """The names of the fields, here and in the records inside, are part of the file format."""

    proposal: Proposal
    step: int = 0
    """Each step has a random stream of its own, so a resumed run needs no generator's state."""
    first: SMCResult | None = None
    """The first search, finished or not. The result's shells are its shells."""
    later: SMCResult | None = None
    """A later search, until the proposal has taken it in."""
    searched: tuple[Sample, ...] = ()
    """Some points of each search that the proposal has taken in."""
    rounds: Rounds = field(default_factory=Rounds)
    is_rugged: bool = False
    is_constant: bool = False
    noise: float = 0.0
    swaps: list[HostArray] = field(default_factory=list)
    shell_blobs: HostArray | None = None
    num_calls: int = 0
    """All but those of a search that is still running, which counts its own."""
    num_spared: int = 0
    """The points in that search's count which the prior's constraint forbade."""
    round_calls: int = 0
    """Those of the rounds since the last search."""
    prior_draws: int = 0
    followed: HostArray = field(default_factory=lambda: np.empty(0))
    """The user's starting points, once they have been climbed from."""

    # With a budget or with gradients.
    is_scouted: bool = False
    """`first` is only a sample of the prior, and so is the first entry of `searched`."""
    num_climbs: int = 0
    has_valleys: bool = False
    """Whether the climbs saw signs of other peaks, or of a curved ridge."""
    most_particles: int | None = None
    """What the budget allowed the latest search."""
    largest_search: int = 0
    spent: float = 0
    """A budget with which another search could not be begun."""
    planned_calls: float = math.inf
    """The budget under which the latest step was taken."""

    # With gradients.
    peaks: tuple[tuple[Peak, tuple[int, ...]], ...] = ()
    """Each with the numbers of the climbs that reached it."""
    references: tuple[tuple[Reference, Schedule], ...] = ()
    is_tuning: bool = False

    @classmethod
    def start(cls, ndim: int) -> "State":
        return cls(Proposal(np.arange(ndim)[None]))

    @property
    def ndim(self) -> int:
        return int(self.proposal.group.shape[1])

    @property
    def latest(self) -> SMCResult | None:
        """The search that the proposal has yet to take in."""
        return self.later if self.searched else self.first

    @property
    def num_searches(self) -> int:
        return max(len(self.searched) - self.is_scouted, 0)

    @property
    def all_calls(self) -> int:
        search = self.latest
        return self.num_calls + (
            search.num_likelihood_calls - self.num_spared if search and not search.complete else 0
        )

    def to_tree(self) -> dict[str, Any]:
        """As plain data, without the first search."""
        parts = [
            vars(part)
            | {
                "sample": tuple(part.sample),
                "outskirts": list(map(tuple, part.outskirts)),
                "bend": part.bend and vars(part.bend),
                "fit": {
                    "mixture": part.fit.distribution.mixture._asdict(),
                    "clusters": part.fit.clusters._asdict(),
                    "ess": part.fit.ess,
                },
            }
            for part in self.proposal.parts
        ]
        return vars(self) | {
            "proposal": {"group": self.proposal.group, "parts": parts},
            "first": None,
            "later": self.later and self.later.to_tree(with_outputs=True),
            "searched": list(map(tuple, self.searched)),
            "rounds": [vars(each) | {"draws": tuple(each.draws)} for each in self.rounds.rounds],
            "peaks": [(peak._asdict(), climbs) for peak, climbs in self.peaks],
            "references": [(fit.to_tree(), steps._asdict()) for fit, steps in self.references],
        }

    @classmethod
    def from_tree(cls, tree: dict[str, Any], first: SMCResult, transform: Transform) -> "State":
        def part(saved: dict[str, Any]) -> Part:
            fit = saved["fit"]
            clusters = Clusters(**fit["clusters"])
            bend = Bend(**saved["bend"]) if saved.get("bend") else None
            # A bijection is a pair of functions, so it is fitted again to the same points.
            bijection = (bend or transform).fit(clusters.points, clusters.weights)
            distribution = ImportanceProposal(Mixture(**fit["mixture"]), bijection)
            restored: dict[str, Any] = {
                "sample": Sample(*saved["sample"]),
                "outskirts": tuple(map(Sample._make, saved["outskirts"])),
                "fit": Fit(distribution, clusters, fit["ess"]),
                "bend": bend,
            }
            return Part(**saved | restored)

        proposal = tree["proposal"]
        rounds = (Round(**each | {"draws": Sample(*each["draws"])}) for each in tree["rounds"])
        restored: dict[str, Any] = {
            "proposal": Proposal(proposal["group"], tuple(map(part, proposal["parts"]))),
            "first": first,
            "later": tree["later"] and SMCResult.from_tree(tree["later"]),
            "searched": tuple(map(Sample._make, tree["searched"])),
            "rounds": Rounds(tuple(rounds)),
            "peaks": tuple((Peak(**peak), tuple(climbs)) for peak, climbs in tree.get("peaks", ())),
            "references": tuple(
                (Reference.from_tree(fit), Schedule(**steps))
                for fit, steps in tree.get("references", ())
            ),
        }
        return cls(**tree | restored)


Stage: TypeAlias = Callable[[State, np.random.Generator], State]
