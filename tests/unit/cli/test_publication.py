"""What `--wait` says of each ship when a publication has ended."""

import pytest

from hawser.cli.publication import report_publication
from hawser.core.base.errors import Problem
from hawser.core.operator.publishing import Publication, RolloutEntry


def entry(node, rule, state="active", online=True):
    problems = [Problem(rule, (), "does not fit.")] if state == "refused" else []
    return RolloutEntry.model_construct(node=node, rule=rule, state=state, online=online, problems=problems)


def test_only_a_connected_ship_that_runs_every_rule_is_called_active(capsys):
    nodes = [entry(ship, "old", online=ship in ("good", "refusing")) for ship in ("good", "refusing", "away", "behind")]
    nodes += [entry("good", "new"), entry("refusing", "new", "refused"), entry("away", "new", online=False)]
    nodes += [entry("behind", "new", "waiting", online=False)]
    publication = Publication(id=1, versions={"old": 1, "new": 1}, offered=True, finished=False, nodes=nodes)
    with pytest.raises(SystemExit, match="2"):
        report_publication(publication, waited=True, quiet=False)
    assert capsys.readouterr().out.splitlines() == [
        "Active on good.",
        "Offline, and had these rules when last seen: away.",
        "Still to come, when they connect: behind.",
    ]
