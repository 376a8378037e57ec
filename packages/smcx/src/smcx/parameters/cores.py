"""Sharing a few long filters among the cores. XLA alone gains little from a second core."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np

from sequince.arrays.types import HostArray
from smcx.tracing.precision import is_checked
from smcx.tracing.staging import PyTree, has_fast_draws

_MOST_ROWS = 32
"""Each thread returns every row, so with more the copying would cost too much."""
_LEAST_SECONDS = 0.005


class Cores:
    """Every thread runs the same executable, so their number changes no bit of the result."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def share(self, run: Callable[[HostArray], PyTree], is_needed: HostArray) -> PyTree:
        """`run(is_needed)`, where `run` computes the rows that its argument marks."""
        began, count = time.process_time(), 1
        if self._seconds > _LEAST_SECONDS and len(is_needed) <= _MOST_ROWS:
            count = min(os.cpu_count() or 1, int(is_needed.sum()))
        if count < 2 or jax.default_backend() != "cpu":
            found = jax.block_until_ready(run(is_needed))
        else:
            found = _on_threads(run, is_needed, count)
        self._seconds = time.process_time() - began
        return found


def _on_threads(run: Callable[[HostArray], PyTree], is_needed: HostArray, count: int) -> PyTree:
    # Each thread has its own copy of JAX's settings.
    promotion = jax.numpy_dtype_promotion, jax.numpy_rank_promotion
    settings: tuple[Any, ...] = jax.enable_x64, *promotion, is_checked, has_fast_draws
    values, owners = [setting.value for setting in settings], is_needed.cumsum() % count

    def part(owner: int) -> PyTree:
        with ExitStack() as stack:
            for setting, value in zip(settings, values, strict=True):
                stack.enter_context(setting(value))
            return jax.device_get(run(is_needed & (owners == owner)))

    with ThreadPoolExecutor(count) as pool:
        parts = list(pool.map(part, range(count)))
    return jax.tree.map(lambda *own: np.stack(own)[owners, np.arange(len(owners))], *parts)
