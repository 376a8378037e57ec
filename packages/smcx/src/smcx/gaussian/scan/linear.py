"""The linear filter by the scan, in sequence or on all times at once."""

from functools import partial

import jax.numpy as jnp
from jax import lax

from smcx.gaussian.arguments import Fields, Terms
from smcx.gaussian.scan import derivatives, time_parallel
from smcx.gaussian.scan.recursion import Carry, begin, finish, recur
from smcx.gaussian.scan.rules import anywhere, with_derivatives
from smcx.gaussian.scan.terms import Model
from smcx.gaussian.scan.zero_variances import guarded
from smcx.gaussian.tasks import Task
from smcx.tracing.staging import compiled


@compiled()
def solve(terms: Terms, task: Task) -> Fields:
    carry, model = begin(terms, task)
    values = partial(time_parallel.solve if task.parallel else recur, wanted=task.wanted)

    def in_sequence(carry: Carry, model: Model) -> Fields:
        # A drawn path moves with the factors themselves.
        if task.num_paths:
            return recur(carry, model, task.wanted)
        return derivatives.in_two_passes(recur, recur, carry, model, task.wanted)

    def in_parallel(carry: Carry, model: Model) -> Fields:
        """The derivatives of a singular model are taken in sequence."""
        terms = model.fixed | model.varying
        shocks = terms["transition_noise"].factor.variances
        # Nothing leads into the first time.
        shocks = shocks[1:] if shocks.ndim == 2 else shocks
        is_regular = shocks.all() & terms["observation_noise"].factor.variances.all()
        is_regular &= carry.factor.variances.all()
        return lax.cond(anywhere(~is_regular), in_sequence, values, carry, model)

    fields = with_derivatives(values, in_parallel if task.parallel else in_sequence)(carry, model)
    # A bad model has a mean of NaN, which reaches no increment whose emission is missing.
    fields["log_evidence_increments"] = jnp.where(
        jnp.isnan(carry.mean[0]), jnp.nan, fields["log_evidence_increments"]
    )
    fields = finish(fields, task)
    return guarded(fields, terms, is_drawn=True) if task.num_paths else fields
