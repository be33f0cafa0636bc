"""`akv check`: checks that anyone can repeat, one subcommand each."""

import argparse
import json

from akv.cli.errors import CommandError

SUMMARY = "Check an installation against published figures."
EXTRA = None

_WIRE = "Run the lifecycle published for akv-agent 0.2.0 on this client, and compare what it sends. Needs no server."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    checks = parser.add_subparsers(required=True, metavar="CHECK")
    wire = checks.add_parser("wire", help=_WIRE, description=_WIRE)
    wire.add_argument("--json", action="store_true", help="print the report as JSON instead of tables")
    wire.set_defaults(check=_check_wire)


def run(arguments: argparse.Namespace) -> int:
    arguments.check(arguments)
    return 0


def _check_wire(arguments: argparse.Namespace) -> None:
    from akv.agent.types import BackendError
    from akv.lab.checks.wire import check_wire
    from akv.lab.checks.wire_report import to_json, to_text

    try:
        result = check_wire()
    except (BackendError, OSError, ValueError) as error:
        raise CommandError(f"the lifecycle did not run to its end: {error}") from error
    print(json.dumps(to_json(result), indent=2) if arguments.json else to_text(result))
    if failed := [check.name for check in result.checks if not check.ok]:
        raise CommandError(f"{len(failed)} of {len(result.checks)} checks do not match, the first being '{failed[0]}'")
