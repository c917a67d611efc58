"""Rules: how they are read, checked and versioned, and how a rule turns a source row into a change.

`rulefile` reads YAML into a `Rule` (`rules`), and `checks` compares the rule with the real tables. A published version
that is given to one node is an `Assignment`, from which both ends derive the same `Plan` (`plan`). On the sending end,
a `Mapper` (`mapping`) applies the plan's filter, columns and transforms to each captured write.
"""
