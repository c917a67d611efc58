"""Makes rules of a parsed document, and says in words what is wrong with one."""

from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hawser.core.base.errors import Problem, RulePath, RulesRefusedError, RuleSyntaxError
from hawser.core.rules.rules import Rule, RuleFile


def parse_rules(document: object) -> list[Rule]:
    """Problems have paths from the top of the document."""
    try:
        rules = RuleFile.model_validate(document).rules
    except ValidationError as error:
        details = error.errors()
        # Pydantic also calls a list too short when its items are invalid.
        causes = [item for item in details if item["type"] != "too_short" or not item["input"]]
        raise RulesRefusedError(dict.fromkeys(_problem(item, document) for item in causes)) from None
    names = [rule.name for rule in rules]
    if twice := [at for at, name in enumerate(names) if names.index(name) != at]:
        raise RulesRefusedError(Problem(names[at], ("rules", at), "is defined twice. Rename one.") for at in twice)
    return rules


def _problem(error: ErrorDetails, document: Any) -> Problem:
    path: RulePath = error["loc"]
    key = next((part for part in reversed(path) if isinstance(part, str)), "")
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, RuleSyntaxError):
        path = (*path, *cause.path)
        message = f"has a filter that {cause}" if len(cause.path) > 1 else str(cause)
    elif "filter" in path:
        message = 'needs conditions under "filter", such as {status: open}'
    elif error["type"] == "missing":
        message = f'lacks the key "{key}". Add it'
    elif error["type"] == "literal_error":
        message = f'has {key} "{error["input"] or ""}". Use {error["ctx"]["expected"]}'
    elif error["type"] in ("model_type", "dict_type"):
        message = f'needs keys and values under "{key}"' if key else 'must start with "rules:"'
    elif error["type"] in ("tuple_type", "list_type"):
        message = f'needs a list under "{key}", such as [a, b]'
    else:
        message = f'has an invalid "{key}": {cause or error["msg"].replace("Tuple", "List")}'
    name = _rule_name(document, path)
    return Problem(name, path, ("" if name else "the file ") + message + ("" if message[-1] in ".?" else "."))


def _rule_name(document: Any, path: RulePath) -> str:
    if len(path) < 2 or not isinstance(path[1], int):
        return ""
    rule = next(item for key, item in document.items() if key.lower() == "rules")[path[1]]
    names = [item for key, item in rule.items() if key.lower() == "name"] if isinstance(rule, dict) else []
    return names[0] if names and isinstance(names[0], str) else f"number {path[1] + 1}"
