"""The compiled engine for linear models on a CPU. It takes NumPy arrays, and computes in float64.

With emissions of shape (T, m) a function runs one model. With (B, T, m) it runs a batch, and every
term has a first axis too. Either may be 1 long in place of B. No value is an error: a model that is
invalid, or that rounding leaves unresolved, has results of NaN. With `may_widen`, one of the second
kind is run again with twice the digits.
"""

from smcx.gaussian.engine.calls import Filter, gradient, gradient_into, log_likelihood, moments
from smcx.gaussian.engine.layout import Model

__all__ = ["Filter", "Model", "gradient", "gradient_into", "log_likelihood", "moments"]
