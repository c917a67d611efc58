"""Hawser's Temporal workflows. Each file is one state machine; `steps`, `waiting` and `timeline` are their tools.

PostgreSQL is the authority. Every run begins by reading it, and can enter at any state. A step is an activity that
checks the state that the workflow expects, makes at most one change, and returns the stored state, which the workflow
follows. A signal names its cause and decides nothing. Histories hold ids, states, counts and names, and never a row's
values or key.
"""
