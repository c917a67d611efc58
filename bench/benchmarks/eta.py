"""How often the ETA's range contains the true finish, on simulated links."""

from collections.abc import Iterator

from bench.harness.link_simulation import KINDS, trials
from bench.harness.testbed import Figure, Stage


def eta(_testbed: Stage) -> Iterator[Figure]:
    for kind in KINDS:
        accuracy = trials(kind, 1000)
        yield Figure(
            f"ETA on a {kind} link",
            f"holds {accuracy.inside:.0%}; the range is {accuracy.median_width:.0%} of the time left",
            "The simulated finish",
            "at least 90%",
            accuracy.inside >= 0.9,
        )
