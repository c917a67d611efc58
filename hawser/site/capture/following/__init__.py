"""Intake's part of `follows`: whose a child row was at its commit, and which rows a parent's move takes along.

docs/adr/0016-follows.md explains the method. `history` has the writes that the binlog shows after intake's cursor, and
`past` undoes those on a snapshot. `scopes` looks up the parents in that past, and `moves` the descendants. `follower`
and `carrying` put the results into an intake step.
"""
