"""Tests on real servers. Most of them share one sandbox, which has a shore and two ships."""

import pytest

pytest.register_assert_rewrite(
    "tests.integration.harness.world",
    "tests.integration.conflicts.work_orders",
    "tests.integration.related.maintenance",
)
