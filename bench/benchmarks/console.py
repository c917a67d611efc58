"""The time that each page of the console spends on API calls, for a large fleet's records beside a small fleet's."""

import time
from concurrent.futures import ThreadPoolExecutor
from random import Random
from statistics import quantiles

from bench.harness.seeding import KEYS, Scale, rule_name, seed
from bench.harness.standalone_api import open_standalone_api
from bench.harness.testbed import Figure, Testbed
from hawser.sandbox.layout import Layout
from hawser.sandbox.toolchain import print_progress

_LARGE, _SMALL = Scale(1000, 50, 100_000, 10_000_000), Scale(10, 50, 1000, 100_000)
_VISITS = 100
_TARGET_MS = 300
_PAGES = {
    "Fleet": ["fleet?limit=50"],
    "Fleet, searched": ["fleet?search=pacific&show=problems&limit=50"],
    "Node": [
        *("status?node={node}", "nodes/{node}/history?hours={hours}"),
        *("snapshots?node={node}&limit=50", "alerts?node={node}&active=true"),
    ],
    "Rules": ["rules?limit=100"],
    "Rule": ["rules/{rule}", "rules/{rule}/rollout?behind=true&limit=100"],
    "Conflicts": ["conflicts?state=AWAITING_MANUAL&limit=50"],
    "Conflicts, closed": ["conflicts?open=false&node={node}&limit=50"],
    "Conflict": ["conflicts/{conflict}", "conflicts?before={conflict}&limit=1"],
    "Where is my row?": ["rules", "whereabouts?rule={rule}&key={node},{key}"],
    "Rejections": ["rejections?limit=50"],
    "Alerts": ["alerts?active=true&limit=50"],
    "Audit": ["audit?limit=50"],
    "Audit, filtered": ["audit?node={node}&action=conflict&limit=50"],
}


def _p95_ms(layout: Layout, scale: Scale) -> dict[str, float]:
    """Seeds a database at this scale, and returns the 95th percentile of each page's time."""
    random = Random(1)
    p95_by_page = {}
    with open_standalone_api(layout) as api, api.client() as client, ThreadPoolExecutor(4) as pool:
        print_progress(f"  Seeding {scale.nodes:,} nodes ...")
        seed(api, scale)
        for page, calls in _PAGES.items():
            times = []
            for _ in range(_VISITS):
                parameters = {"node": f"ship-{random.randint(1, scale.nodes):04}", "hours": random.choice((1, 24, 720))}
                parameters |= {"rule": rule_name(random.randrange(scale.rules)), "key": random.randrange(KEYS)}
                parameters |= {"conflict": random.randint(1, scale.closed_conflicts)}
                started = time.perf_counter()
                for response in pool.map(client.get, [f"/v1/{call.format(**parameters)}" for call in calls]):
                    response.raise_for_status()
                times.append((time.perf_counter() - started) * 1000)
            p95_by_page[page] = quantiles(times, n=20)[-1]
    return p95_by_page


def console(testbed: Testbed) -> list[Figure]:
    small, large = _p95_ms(testbed.layout, _SMALL), _p95_ms(testbed.layout, _LARGE)
    return [
        Figure(
            f"Console, P95: {page}",
            f"{ms:.0f} ms, {ms / small[page]:.1f} times as long",
            f"{_SMALL.nodes} nodes: {small[page]:.0f} ms",
            f"under {_TARGET_MS} ms",
            ms < _TARGET_MS,
        )
        for page, ms in large.items()
    ]
