"""Checks `follows` and `references`: against the shore's table, and against the rules that run beside the rule."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from hawser.core.base.errors import Problem, suggest
from hawser.core.rows.schema import ForeignKey, Table, TableName
from hawser.core.rules.policies import Flaw
from hawser.core.rules.related.chain import RuleAndTable, followed_keys, parents_of, resolve_chains
from hawser.core.rules.rules import Follows, Rule

MAX_DEPTH = 15
"""MySQL's own limit for cascades."""
_FOLLOWS = ("follows",)


def relation_flaws(rule: Rule, table: Table) -> Iterator[Flaw]:
    """Checks the columns under `follows` and `references`. The shore's table has every listed column."""
    followed = rule.follows.names if rule.follows else ()
    flaws = [flaw for name in followed for flaw in _column_flaws(rule, name, "follows")]
    yield from flaws
    if followed and not flaws and not followed_keys(rule, table):
        keys = [", ".join(key.columns) for key in table.foreign_keys]
        advice = f"Its foreign keys are on: {'; '.join(keys)}." if keys else "Add one, or give the rule a filter."
        yield Flaw(_FOLLOWS, f"follows {', '.join(followed)}, but {table.name} has no such foreign key. {advice}")
    stated = list(rule.references or ())
    for place, name in enumerate(stated):
        item, where = rule.listed(name), ("references", name)
        if not rule.written_on("ship"):
            yield Flaw(where, "goes up, so no ship gets its rows. Remove references.")
        elif not item:
            yield from _column_flaws(rule, name, "references")
        elif item in map(rule.listed, stated[:place]):
            yield Flaw(where, f'has "{name}" under references twice. Keep one.')
        elif item in rule.followed_columns:
            yield Flaw(where, f'has "{name}" under both follows and references. Keep one.')
        elif not any(table[item.target].name in key.columns for key in table.foreign_keys):
            yield Flaw(where, f'has "{name}" under references, which is in no foreign key of {table.name}. Remove it.')


def _column_flaws(rule: Rule, name: str, key: str) -> Iterator[Flaw]:
    if not (item := rule.listed(name)):
        advice = suggest(name, (listed.target for listed in rule.columns), "List it under columns.")
        yield Flaw((key,), f'has "{name}" under {key}, but does not list it. {advice}')
    elif item.transform:
        yield Flaw((key,), f'has "{name}" under {key}, and transforms it. Remove the transform.')


def ambiguous_parent_problems(rule: Rule, table: Table, parents: Mapping[TableName, Table]) -> Iterator[Problem]:
    """Checks that a followed foreign key names one parent row. MySQL also allows one to an index that is not unique."""
    for key in followed_keys(rule, table):
        referenced, parent = {name.lower() for name in key.referenced}, parents.get(key.parent)
        indexes = filter(None, (parent.key, *parent.unique_keys)) if parent else ()
        if parent and not any(referenced.issuperset(map(str.lower, index)) for index in indexes):
            yield Problem(
                rule.name,
                _FOLLOWS,
                f"follows a foreign key to {key.parent} ({', '.join(key.referenced)}), which is not unique there. "
                "A row could have parents on several ships. Follow a foreign key to a primary key or a unique index.",
            )


def family_problems(rules: Mapping[str, RuleAndTable]) -> list[Problem]:
    """Returns what is wrong with `follows` among rules that are to run together."""
    problems = [
        Problem(name, *flaw)
        for name, (rule, _) in rules.items()
        if rule.follows
        for flaw in _parent_flaws(rule, rule.follows, rules)
    ]
    return problems or [Problem(name, *flaw) for name in rules for flaw in _owner_flaws(name, rules)]


def _parent_flaws(rule: Rule, follows: Follows, rules: Mapping[str, RuleAndTable]) -> Iterator[Flaw]:
    subject = f'follows rule "{follows.rule}"'
    if follows.rule not in rules:
        advice = suggest(follows.rule, rules.keys() - {rule.name}, "Publish the two together, or retire them together.")
        yield Flaw(("follows", "rule"), f"{subject}, which would not be running. {advice}")
        return
    parent, parents = rules[follows.rule][0], [found for found, _ in parents_of(rule.name, rules)]
    tables = [member.shore_table for member in (rule, *parents)]
    keys = [key for key in followed_keys(*rules[rule.name]) if key.parent == parent.shore_table]
    last = (parents or [rule])[-1].follows
    if len(set(tables)) < len(tables) or (last and last.rule in rules):
        yield Flaw(_FOLLOWS, f"{subject}, which leads back to its own table. Give one of those rules a filter instead.")
    elif len(parents) > MAX_DEPTH:
        yield Flaw(_FOLLOWS, f"has more than {MAX_DEPTH} rules above it. Give one of them a filter instead.")
    elif not keys:
        names = ", ".join(follows.names)
        yield Flaw(("follows", "rule"), f"{subject}, but {names} does not refer to its table, {parent.shore_table}.")
    else:
        yield from (Flaw(_FOLLOWS, f"{subject}, which {why}") for why in _mismatches(rule, parent, keys[0]))


def _mismatches(rule: Rule, parent: Rule, key: ForeignKey) -> Iterator[str]:
    """Yields the reasons why a rule cannot follow that parent. Each continues `which ...`."""
    synced = {item.target.lower() for item in parent.columns if not item.transform}
    pairs = zip(key.columns, key.referenced, strict=True)
    if unsynced := [name for name in key.referenced if name.lower() not in synced]:
        yield f'does not sync "{unsynced[0]}" as it is, though the foreign key refers to it. List it there.'
    elif not any(rule.name_of_shore_column(a, "ship") and parent.name_of_shore_column(b, "ship") for a, b in pairs):
        yield "it is tied to only by fixed values. Follow a column that the ship has."
    if parent.dataset_window:
        yield "has a dataset_window. A window moves without a write, so no child can follow it. Use a filter."
    if parent.nodes is not None and (rule.nodes is None or not set(rule.nodes) <= set(parent.nodes)):
        yield f"runs only on {', '.join(parent.nodes)}. Give this rule no other nodes."
    if parent.on_leave != rule.on_leave:
        yield f"has on_leave: {parent.on_leave}. A child goes where its parent goes, so give both the same."


def _owner_flaws(name: str, rules: Mapping[str, RuleAndTable]) -> Iterator[Flaw]:
    """Checks that the shore can tell which ship has a parent that only came up from a ship."""
    rule, chains = rules[name][0], resolve_chains(name, rules)
    is_for_one_ship = rule.nodes is not None and len(rule.nodes) == 1
    if not (rule.sent_by("shore") and chains) or chains.shore.attributes or rule.node_references or is_for_one_ship:
        return
    if parent := next((found for found, _ in parents_of(name, rules) if found.direction == "up"), None):
        yield Flaw(
            _FOLLOWS,
            f'follows rule "{parent.name}", whose rows on the shore do not say which ship they came from. Give that '
            "rule a filter or a fixed value with $node.",
        )


def is_scoped(rule: Rule) -> bool:
    """Returns whether the shore sends a ship only some of the rule's rows."""
    return rule.sent_by("shore") and bool(rule.filter_on("shore").parts or rule.follows or rule.dataset_window)


def reference_notices(
    uploaded: Collection[str],
    rules: Mapping[str, RuleAndTable],
    published: Mapping[str, RuleAndTable],
    foreign_keys: Sequence[ForeignKey],
) -> Iterator[Problem]:
    """Yields a warning for each foreign key whose parent a ship may lack, and for which its rule states no policy.

    `rules` would run in place of `published`. A rule that is not among the `uploaded` ones is named only if one of
    those starts to keep its parents from a ship, and the warning is then that one's.
    """
    dividers, divided = _dividing_rules(rules), _dividing_rules(published)
    for key in (key for key in foreign_keys if key.parent in dividers):
        causes = [name for name in dividers[key.parent] if name in uploaded and key.parent not in divided]
        for rule, _ in rules.values():
            if not (column := _column_without_policy(rule, key)):
                continue
            outcome = (
                f"Such a row arrives with the id alone. State that with references: {{{column}: id_only}}, "
                "or say refuse to keep it from the ship."
            )
            if rule.name in uploaded:
                message = f'lists "{column}", which can refer to a row of {key.parent} that a ship does not get.'
                yield Problem(rule.name, ("columns",), f"{message} {outcome}", warning=True)
            elif causes:
                message = (
                    f'keeps rows of {key.parent} from a ship, to which "{column}" of rule "{rule.name}" can refer.'
                )
                yield Problem(causes[0], ("filter",), f"{message} {outcome}", warning=True)


def _dividing_rules(rules: Mapping[str, RuleAndTable]) -> dict[TableName, list[str]]:
    """Returns each table of which a ship gets only some rows, with the rules that make it so."""
    dividers: dict[TableName, list[str]] = {}
    for name, (own, _) in rules.items():
        family = [own, *(rule for rule, _ in parents_of(name, rules))]
        if own.sent_by("shore") and any(rule.filter_on("shore").parts or rule.dataset_window for rule in family):
            dividers.setdefault(own.shore_table, []).extend(rule.name for rule in family)
    return dividers


def _column_without_policy(rule: Rule, key: ForeignKey) -> str | None:
    """Returns the column by which the rule sends ships a foreign key, unless the rule says what that key means."""
    if rule.shore_table != key.child or not rule.written_on("ship") or rule.follows_key(key.columns, "shore"):
        return None
    if rule.reference_policy(key.columns, "shore") or _is_filtered_alike(rule, key.columns):
        return None
    return rule.name_of_shore_column(key.columns[-1], "ship")


def _is_filtered_alike(rule: Rule, columns: Sequence[str]) -> bool:
    """Returns whether the rule's own filter tests the foreign key, as `vessel_id: $node.vessel_id` does."""
    tested = {getattr(part, "column", "").lower() for part in rule.filter_on("shore").parts}
    return all(name.lower() in tested for name in columns)
