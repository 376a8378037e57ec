"""Ending a worker that hangs because it was forked after JAX had started.

A fork copies no threads, so JAX's first compilation or large operation there waits for ever. Small
operations work, as does a density that uses no JAX, so only a worker that is stuck is ended.
"""

import os
import sys
import threading
import time

EXPLANATION = (
    "A worker that is forked after JAX or smcx has run hangs as soon as it uses JAX, since a fork "
    'copies no threads. Make the pool from multiprocessing.get_context("spawn").'
)
_WAITING_FOR_JAX = ("jax", "smcx", "sequince.arrays", "sequince.model.vectorizing")
_IDLE_CHECKS, _BUSY_SECONDS = 4, 0.002

_needs_watching = False


def has_jax_started() -> bool:
    """Whether JAX has started its threads. Its public ways of asking would start them."""
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


def _after_fork() -> None:
    global _needs_watching
    _needs_watching = has_jax_started()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def watch_for_hang() -> None:
    """In a process that was forked with JAX started, watch the calling thread from now on."""
    global _needs_watching
    if _needs_watching:
        _needs_watching = False
        threading.Thread(target=_watch, args=[threading.get_ident()], daemon=True).start()


def _watch(thread: int) -> None:
    idle = 0
    while idle < _IDLE_CHECKS:
        before = time.process_time()
        time.sleep(1)
        frame = sys._current_frames().get(thread)
        module = str(frame and frame.f_globals.get("__name__"))
        is_idle = time.process_time() - before < _BUSY_SECONDS
        idle = idle + 1 if is_idle and module.startswith(_WAITING_FOR_JAX) else 0
    print(EXPLANATION, file=sys.stderr, flush=True)
    os._exit(1)
