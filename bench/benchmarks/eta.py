"""How often the ETA's range contains the true finish, on simulated links."""

from collections.abc import Iterator

from bench.harness.link_simulation import LINK_KINDS, measure_eta_accuracy
from bench.harness.testbed import Figure, Testbed


def eta(_testbed: Testbed) -> Iterator[Figure]:
    for kind in LINK_KINDS:
        accuracy = measure_eta_accuracy(kind, 1000)
        yield Figure(
            f"ETA on a {kind} link",
            f"holds {accuracy.inside:.0%}; the range is {accuracy.median_width:.0%} of the time left",
            "The simulated finish",
            "at least 90%",
            accuracy.inside >= 0.9,
        )
