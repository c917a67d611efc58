"""x"""

from collections.abc import Callable
from functools import partial
from random import Random

from hawser.core.base.pacing import backoff_seconds


def exponential_backoff(limit_seconds: float) -> Callable[[int], float]:
    return partial(backoff_seconds, limit_seconds=limit_seconds, random=Random())
