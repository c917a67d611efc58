"""Runs the `hawser-ship` command as `python -m ship_agent`."""

from ship_agent.commands import main

main(prog_name="hawser-ship")
