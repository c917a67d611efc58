"""How often the ETA's range contains the true finish, on simulated links."""

from __future__ import annotations

from bench.links import KINDS, trials
from bench.stage import Figure, Stage


def eta(stage: Stage) -> list[Figure]:
    return [
        Figure(
            f"ETA on a {kind} link",
            f"holds {found.inside:.0%}; the range is {found.median_width:.0%} of the time left",
            "The simulated finish",
            "at least 90%",
            found.inside >= 0.9,
        )
        for kind in KINDS
        for found in [trials(kind, 1000)]
    ]
