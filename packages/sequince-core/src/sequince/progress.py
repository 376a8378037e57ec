"""Progress bars."""

from typing import Any

from tqdm import tqdm


def progress_bar(enabled: bool, *, unit: str, total: int | None = None, initial: int = 0) -> Any:
    """A tqdm bar on standard error. It prints nothing unless that is a terminal."""
    return tqdm(total=total, initial=initial, unit=f" {unit}", disable=None if enabled else True)
