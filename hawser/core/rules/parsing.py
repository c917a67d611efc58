"""Validates a parsed rule document, and turns pydantic's errors into messages for the rule's author."""

from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hawser.core.base.errors import Problem, RulePath, RulesRefusedError, RuleSyntaxError, full_stop
from hawser.core.rules.rules import Rule, RuleFile

_EXAMPLES = {"follows": "{column: order_id, rule: orders}", "references": "{assignee_id: id_only}"}


def parse_rules(document: object) -> list[Rule]:
    """Returns the document's rules, or raises RulesRefusedError. Its problems' paths start at the document's top."""
    try:
        rules = RuleFile.model_validate(document).rules
    except ValidationError as error:
        details = error.errors()
        # Pydantic also calls a list too short when its items are invalid.
        causes = [item for item in details if item["type"] != "too_short" or not item["input"]]
        raise RulesRefusedError(dict.fromkeys(_problem(item, document) for item in causes)) from None
    names = [rule.name for rule in rules]
    repeats = [
        Problem(name, ("rules", index), "is defined twice. Rename one.")
        for index, name in enumerate(names)
        if names.index(name) != index
    ]
    if repeats:
        raise RulesRefusedError(repeats)
    return rules


def _problem(error: ErrorDetails, document: Any) -> Problem:
    path: RulePath = error["loc"]
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, RuleSyntaxError):
        path = (*path, *cause.path)
        message = f"has a filter that {cause}" if len(cause.path) > 1 else str(cause)
    else:
        message = _explain(error, cause)
    name = _rule_name(document, path)
    return Problem(name, path, full_stop(message if name else f"the file {message}"))


def _explain(error: ErrorDetails, cause: Exception | None) -> str:
    """Rewords one of pydantic's own errors, so that it continues `rule "name" ...`."""
    if "filter" in error["loc"]:
        return 'needs conditions under "filter", such as {status: open}'
    key = next((part for part in reversed(error["loc"]) if isinstance(part, str)), "")
    match error["type"]:
        case "literal_error" if error["loc"][-2:-1] == ("references",):
            return f'has the policy "{error["input"] or ""}" for "{key}". Use {error["ctx"]["expected"]}'
        case "literal_error" if key == "keys":
            return 'needs the word interleaved under "keys". The columns that identify a row go under "key"'
        case "string_type" if error["loc"][-2:] == ("follows", "column"):
            return 'needs one name under "column". The names of a composite key go under "columns"'
        case "model_type" | "dict_type" if key in _EXAMPLES:
            return f'needs keys and values under "{key}", such as {_EXAMPLES[key]}'
        case "missing":
            return f'lacks the key "{key}". Add it'
        case "literal_error":
            return f'has {key} "{error["input"] or ""}". Use {error["ctx"]["expected"]}'
        case "model_type" | "dict_type":
            return f'needs keys and values under "{key}"' if key else 'must start with "rules:"'
        case "tuple_type" | "list_type":
            return f'needs a list under "{key}", such as [a, b]'
    return f'has an invalid "{key}": {cause or error["msg"].replace("Tuple", "List")}'


def _rule_name(document: Any, path: RulePath) -> str:
    """Returns the name of the rule that a path leads into, or its number if it has none. Empty outside any rule."""
    if len(path) < 2 or not isinstance(path[1], int):
        return ""
    rule = next(item for key, item in document.items() if key.lower() == "rules")[path[1]]
    names = [item for key, item in rule.items() if key.lower() == "name"] if isinstance(rule, dict) else []
    return names[0] if names and isinstance(names[0], str) else f"number {path[1] + 1}"
