"""`temper` as a sampler of bilby."""

from typing import Any, ClassVar

from ensemble.tempering.results import TemperedResult
from ensemble.tempering.run import temper
from sequince.frameworks.bilby import BilbySampler
from sequince.statistics.samples import Samples


class Ensemble(BilbySampler):
    """`bilby.run_sampler(likelihood, priors, sampler="ensemble")` runs `ensemble.temper`.

    It takes bilby's `npool`, `pool`, `resume`, `check_point` and `exit_code`, and these arguments
    of `temper`: `seed`, `effective_samples`, `evidence_error`, `nsweeps`, `nwalkers`,
    `search_draws` and `progress`.
    """

    sampler_name = "ensemble"
    default_kwargs: ClassVar[dict[str, Any]] = BilbySampler.default_kwargs | {
        "effective_samples": 4000,
        "evidence_error": 0.05,
        "nsweeps": 2**16,
        "nwalkers": None,
        "search_draws": None,
    }

    def sample(self, *model: Any, **options: Any) -> TemperedResult:
        return temper(*model, **options)

    def describe(self, run: TemperedResult) -> Samples:
        self.result.walkers, self.result.nburn = run.positions.swapaxes(0, 1), int(run.burn_in)
        # plot_walkers fails on a prior that has no name.
        labels = zip(self.result.parameter_labels, run.names, strict=True)
        self.result.parameter_labels = [label or name for label, name in labels]
        chain = run.as_samples()
        size = min(run.effective_sample_size.min(), len(chain.pooled().values))
        return chain.resampled(max(int(size), 1), self.kwargs["seed"])
