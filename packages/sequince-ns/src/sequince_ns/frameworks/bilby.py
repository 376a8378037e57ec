"""`sample` as a sampler of bilby."""

from typing import Any, ClassVar

import pandas as pd

from sequince.frameworks.bilby import BilbySampler
from sequince.statistics.samples import Samples
from sequince_ns.front_door import sample
from sequince_ns.results.run import NestedSamplingSMCResult


class Sequince(BilbySampler):
    """`bilby.run_sampler(likelihood, priors, sampler="sequince")` runs `sequince_ns.sample`.

    It takes bilby's `npool`, `pool`, `resume`, `check_point` and `exit_code`, and these arguments
    of `sample`: `seed`, `precision`, `effective_samples`, `max_refinement_calls`, `max_calls`,
    `num_particles` and `progress`.
    """

    sampler_name = "sequince"
    default_kwargs: ClassVar[dict[str, Any]] = BilbySampler.default_kwargs | {
        "precision": 0.05,
        "effective_samples": 4000,
        "max_refinement_calls": 1_000_000,
        "max_calls": None,
        "num_particles": None,
    }

    def sample(self, *model: Any, **options: Any) -> NestedSamplingSMCResult:
        names = self.search_parameter_keys
        periodic = [name for name in names if self.priors[name].boundary == "periodic"]
        return sample(*model, periodic=periodic, **options)

    def describe(self, run: NestedSamplingSMCResult) -> Samples:
        points, weights, log_likelihoods, _ = run.posterior
        self.result.nested_samples = pd.DataFrame(points, columns=run.names).assign(
            weights=weights, log_likelihood=log_likelihoods
        )
        return run.as_samples().resampled(seed=self.kwargs["seed"])
