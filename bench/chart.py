"""Draws the chart of the performance page from the output of `./dev bench --json`.

Usage: python -m bench.chart RUN.json... > docs/performance.svg
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from html import escape
from pathlib import Path
from statistics import median

import orjson

_LEFT, _WIDTH, _ROW = 350, 320, 28


def _svg_elements(shares: dict[str, list[float]]) -> Iterator[str]:
    height = _ROW * (len(shares) + 2)
    font = 'font-family="sans-serif" font-size="13"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" {font}>'
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield f'<text x="{_LEFT}" y="20">Hawser, as a share of the peer\'s time or bytes</text>'
    for row, (name, runs) in enumerate(shares.items(), 1):
        y = _ROW * row + 6
        low, middle, high = (_WIDTH * pick(runs) for pick in (min, median, max))
        yield f'<text x="{_LEFT - 10}" y="{y + 14}" text-anchor="end">{escape(name)}</text>'
        yield f'<rect x="{_LEFT}" y="{y}" width="{_WIDTH}" height="18" fill="#dde3ea"/>'
        yield f'<rect x="{_LEFT}" y="{y}" width="{middle:.0f}" height="18" fill="#3f7fbf"/>'
        yield f'<path d="M{_LEFT + low:.0f} {y + 9}H{_LEFT + high:.0f}" stroke="black" stroke-width="2"/>'
        yield f'<text x="{_LEFT + high + 6:.0f}" y="{y + 14}">{median(runs):.0%}</text>'
    yield f'<text x="{_LEFT}" y="{height - 8}" fill="#555">Grey is the peer. A line spans several runs.</text></svg>'


def main() -> None:
    shares = defaultdict(list)
    for file in sys.argv[1:]:
        for figure in orjson.loads(Path(file).read_bytes()):
            if figure["share"]:
                shares[figure["name"]].append(figure["share"])
    sys.stdout.writelines(f"{element}\n" for element in _svg_elements(shares))


main()
