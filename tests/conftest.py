"""Adds the option `--thorough`, without which the slowest variants of the tests are left out."""

import re


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="Also run the cases that CI has no time for.")


def pytest_collection_modifyitems(config, items):
    """Deselects the cases that are marked `thorough`, unless `--thorough` is given.

    A bare mark covers all of a test's cases. A mark with patterns covers the cases whose id starts with one of them.
    """

    def is_thorough(item):
        case = item.name.partition("[")[2]
        return any(re.match("|".join(mark.args), case) for mark in item.iter_markers("thorough"))

    if not config.getoption("--thorough"):
        config.hook.pytest_deselected(items=list(filter(is_thorough, items)))
        items[:] = [item for item in items if not is_thorough(item)]
