"""Gathers the verbs."""

import click

from cli import (
    alerts,
    audit,
    backlog,
    conflicts,
    doctor,
    events,
    loads,
    nodes,
    rules,
    sandbox,
    serve,
    shore,
    status,
    usage,
    users,
    verify,
    wait,
    where,
    workflows,
)
from hawser import __version__
from hawser.granting import grants_command
from hawser.terminal import Commands

main = click.version_option(__version__)(
    Commands(
        "hawser",
        help="Keeps MySQL tables in step between a fleet of ships and one shore site.\n\n"
        "Finds the operator API by HAWSER_URL, HAWSER_TOKEN and HAWSER_CA_FILE, else by the running sandbox.",
        context_settings={"help_option_names": ["-h", "--help"]},
        commands=[
            alerts.alerts,
            audit.audit,
            backlog.backlog,
            conflicts.conflicts,
            users.console,
            doctor.doctor,
            events.events,
            grants_command("shore"),
            loads.loads,
            nodes.nodes,
            rules.rules,
            sandbox.demo,
            sandbox.sandbox,
            serve.serve,
            shore.shore,
            status.status,
            usage.usage,
            users.users,
            verify.verify,
            wait.wait,
            where.where,
            workflows.workflows,
        ],
    )
)
