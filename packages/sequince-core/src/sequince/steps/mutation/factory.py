"""The mutation arguments of the standard pipelines."""

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

from sequince.arrays.arguments import choose
from sequince.errors import ArgumentError
from sequince.model.densities import LogDensity
from sequince.model.priors import Prior, PriorTransform
from sequince.model.transforms import AffineTransform, ComposedTransform, Transform, as_transform
from sequince.proposals.moves import EnsembleMove
from sequince.steps.base import Step
from sequince.steps.mutation.adapters import (
    BlackJAXMutation,
    EmceeMutation,
    ErynMutation,
    MiniPCNMutation,
)
from sequince.steps.mutation.adaptive import AdaptiveMutation
from sequince.steps.mutation.base import Mutation
from sequince.steps.mutation.ensemble import EnsembleMutation
from sequince.steps.mutation.metropolis import MetropolisHastings, RandomWalk

MUTATIONS: dict[str, type[Mutation]] = {
    "adaptive": AdaptiveMutation,
    "random-walk": RandomWalk,
    "metropolis": MetropolisHastings,
    "blackjax": BlackJAXMutation,
    "minipcn": MiniPCNMutation,
    "emcee": EmceeMutation,
    "eryn": ErynMutation,
}


def make_mutation(
    mutation: str | EnsembleMove | Step | None,
    mutation_kwargs: Mapping[str, Any] | None,
    particle_transform: Transform | str | None,
    log_prior: LogDensity,
) -> list[Step]:
    """The mutation steps of a pipeline: one, or none if `mutation` is None.

    `mutation` is a key of `MUTATIONS`, whose class takes `mutation_kwargs`; an `EnsembleMove`, for
    which `EnsembleMutation` does; or a step ready made.
    With `particle_transform="auto"`, the default mutation works in the normal coordinates of a
    `Prior`, BlackJAX in whitened ones, and the others in the user's own.
    """
    settings = dict(mutation_kwargs or {})
    is_auto = isinstance(particle_transform, str) and particle_transform == "auto"
    # A step is callable, and may have a method named propose for its own use.
    is_move = isinstance(mutation, EnsembleMove) and (
        isinstance(mutation, type) or not callable(mutation)
    )
    if not (is_move or isinstance(mutation, str)):
        if settings or not (is_auto or particle_transform is None):
            raise ArgumentError(
                "mutation_kwargs and particle_transform go with a mutation given by name. "
                "Pass them to the step's own constructor."
            )
        return [] if mutation is None else [cast(Step, mutation)]
    if isinstance(mutation, str):
        kind = choose("mutation", mutation, MUTATIONS)
    else:
        kind, settings = EnsembleMutation, settings | {"proposal": mutation}
    fields = [field for field in dataclasses.fields(kind) if field.name != "transform"]
    names = [field.name for field in fields]
    if unknown := [name for name in settings if name not in names]:
        raise ArgumentError(f"mutation={mutation!r} takes the options {names}; got {unknown}.")
    if kind is MetropolisHastings and "proposal" not in settings:
        raise ArgumentError('mutation="metropolis" needs mutation_kwargs={"proposal": function}.')
    if isinstance(log_prior, Prior) and not log_prior.is_continuous:
        raise ArgumentError(
            "The prior has no density for a pipeline's mutation to move in, since "
            f"{log_prior.why_no_density}. Pass it to sequince_ns.sample or ensemble.temper."
        )
    transform = (
        _automatic(kind, log_prior, settings) if is_auto else as_transform(particle_transform)
    )
    return [kind(transform=transform, **settings)]


def _automatic(
    kind: type[Mutation], log_prior: LogDensity, settings: dict[str, Any]
) -> Transform | None:
    chosen: list[Transform] = []
    if (
        kind in (AdaptiveMutation, BlackJAXMutation)
        and isinstance(log_prior, Prior)
        and "block" not in settings
    ):
        chosen.append(PriorTransform(log_prior))
    if kind is BlackJAXMutation:
        chosen.append(AffineTransform())
    return ComposedTransform(chosen) if chosen else None
