"""The manual's links, commands, settings and tables match the product."""

import re
import shlex

import click
import pytest

from hawser.cli.main import main
from hawser.core.conflicts.states import TRANSITIONS
from hawser.settings import ShipSettings, ShoreSettings
from ship_agent.commands import main as ship_main
from tests import ROOT

PAGES = {page: page.read_text("utf-8") for page in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md")))}
REQUIREMENT_NUMBERS = {
    "FR": range(1, 17),
    "NFR": [*range(1, 6), *range(101, 118)],
    "AC": range(1, 21),
    "POC": range(1, 14),
}
# A command starts a line or a code span, or follows a prompt, `./dev` or `docker compose exec api`.
COMMAND = re.compile(r"(?:^|`|\$ |dev |api )(hawser(?:-ship)? [a-z][^`|>\n]*)", re.MULTILINE)


def page(name):
    return PAGES[ROOT / "docs" / name]


def anchors(text):
    """Returns the anchor that GitHub makes of each heading."""
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_link_leads_to_a_file_and_a_heading():
    broken = []
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            if not target.exists() or (anchor and anchor not in anchors(PAGES.get(target, ""))):
                broken.append((path.name, file, anchor))
    assert broken == []


def usage_error(line):
    """Returns why the program would refuse this command line's verbs or options, or None if it has them all."""
    program, *words = shlex.split(line, comments=True)
    command = main if program == "hawser" else ship_main
    while words and isinstance(command, click.Group):
        command = command.get_command(click.Context(command), words.pop(0))
        if not command:
            return f"no such verb: {line}"
    options = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
    unknown = set(re.findall(r"(?<!\S)\[?(--[a-z-]+)", " ".join(words))) - options
    return f"no {unknown}: {line}" if unknown else None


def test_each_command_has_verbs_and_options_that_exist():
    lines = [line for text in PAGES.values() for line in COMMAND.findall(text)]
    assert len(lines) > 100
    assert list(filter(None, map(usage_error, lines))) == []
    assert usage_error("hawser rules aply") and usage_error("hawser wait --nodes x")


@pytest.mark.parametrize("settings", [ShipSettings, ShoreSettings])
def test_each_setting_is_described(settings):
    assert [name for name in settings.model_fields if f"`{name}`" not in page("settings.md")] == []


def test_the_conflict_state_diagram_matches_the_transitions_in_the_code():
    arrows = "".join(
        f"  {state} --> {following}\n" for state, all_next in TRANSITIONS.items() for following in all_next
    )
    assert f"stateDiagram-v2\n{arrows}```" in page("workflows.md")


def test_each_requirement_has_one_row_whose_tests_exist():
    text = page("requirements.md")
    ids = [f"{kind}-{number:03}" for kind, numbers in REQUIREMENT_NUMBERS.items() for number in numbers]
    assert sorted(re.findall(r"\b[A-Z]+-\d{3}", text)) == sorted(ids)
    paths = re.findall(r"`(tests/[\w/.]+|\w+/test_\w+\.py)`", text)
    folders = (ROOT, ROOT / "tests/integration")
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []
