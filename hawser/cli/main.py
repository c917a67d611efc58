"""The top-level command group, which lists the verbs and imports a verb's module only when that verb is called."""

from importlib import import_module
from inspect import cleandoc

import click

from hawser import __version__
from hawser.granting import grants_command
from hawser.terminal import CommandGroup

# Each verb's module, and the first sentence of its help. The verb's docstring holds the rest of its help, if any.
_VERBS = {
    "alerts": ("hawser.cli.verbs.alerts", "See what needs attention."),
    "audit": ("hawser.cli.verbs.audit", "See who did what, and check that the record is whole."),
    "backlog": ("hawser.cli.verbs.backlog", "End old changes that are no longer worth their bytes."),
    "conflicts": ("hawser.cli.verbs.conflicts", "Look at rows that two ends changed at once, and decide them."),
    "console": ("hawser.cli.verbs.users", "Print an address that opens the console as you."),
    "demo": ("hawser.cli.verbs.sandbox", "Show a sample fleet syncing, in a sandbox that stays up."),
    "doctor": ("hawser.cli.verbs.doctor", "Check one MySQL server or the whole shore, changing nothing."),
    "events": ("hawser.cli.verbs.events", "Look up changes and their results, and resend rejected ones."),
    "loads": ("hawser.cli.verbs.loads", "Follow and steer initial loads."),
    "nodes": ("hawser.cli.verbs.nodes", "Add ships, and look after their identity and their link."),
    "rules": ("hawser.cli.verbs.rules", "Say which tables sync, and how."),
    "sandbox": ("hawser.cli.verbs.sandbox", "Run a local fleet of real servers."),
    "serve": ("hawser.cli.verbs.serve", "Run one of the shore's roles."),
    "shore": ("hawser.cli.verbs.shore", "Set up the shore, and look after its capture."),
    "status": ("hawser.cli.verbs.status", "Show each node and each flow."),
    "usage": ("hawser.cli.verbs.usage", "Show the bytes on the link by day, node and rule."),
    "users": ("hawser.cli.verbs.users", "Give people roles and tokens."),
    "verify": ("hawser.cli.verbs.verify", "Compare the rows of RULE, or of every rule, on both ends."),
    "wait": ("hawser.cli.verbs.wait", "Wait until every change committed before now has its result."),
    "where": ("hawser.cli.verbs.where", "Show where a row is: its changes, commands and conflicts."),
    "workflows": ("hawser.cli.verbs.workflows", "Check Temporal's histories against this release."),
}


class _LazyCommands(CommandGroup):
    """A group with a placeholder for each verb, which is enough to list the verbs and to suggest a spelling."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in _VERBS else super().get_command(ctx, cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        click.Group(commands=self.commands).format_commands(ctx, formatter)


def _load(verb: str) -> click.Command:
    """Imports a verb's command, and puts its sentence from `_VERBS` in front of its docstring as the help text."""
    module, summary = _VERBS[verb]
    command: click.Command = getattr(import_module(module), verb)
    command.help = f"{summary} {cleandoc(command.callback.__doc__ or '')}".strip()
    return command


main = click.version_option(__version__)(
    _LazyCommands(
        "hawser",
        help="Keeps MySQL tables in step between a fleet of ships and one shore site.\n\n"
        "Finds the operator API by HAWSER_URL, HAWSER_TOKEN and HAWSER_CA_FILE, else by the running sandbox.",
        context_settings={"help_option_names": ["-h", "--help"]},
        commands=[
            grants_command("shore"),
            *(click.Command(verb, help=summary) for verb, (_, summary) in _VERBS.items()),
        ],
    )
)
