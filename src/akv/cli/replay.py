"""`akv replay`: send a recorded agent run to a server under a policy, and report what each turn cost."""

import argparse
import json
import sys
from pathlib import Path

from akv.cli.errors import CommandError

SUMMARY = "Send a recorded agent run to a server under a policy, and measure each turn."
EXTRA = "lab"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, metavar="TRACE", help="a tau-bench results file or a SWE-agent .traj file")
    parser.add_argument("--url", required=True, help="the server, as printed by `akv serve`")
    parser.add_argument(
        "--policy",
        required=True,
        help="full (keep everything), auto (fit the window), budget:tokens=N, rolling:keep=N (drop the results of all "
        "but the last N tool turns), trim:keep=N (blank the same results in the text), or a policy's TOML file",
    )
    parser.add_argument("--run", type=int, default=0, metavar="N", help="which run of the file, from 0 (default: 0)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON instead of a table")
    parser.add_argument("--tokenizer", metavar="MODEL", help="a Hugging Face name or a folder (default: the server's)")
    parser.add_argument("--api-key", help="sent to the server as a bearer token")
    parser.add_argument(
        "--cache-salt", metavar="SALT", help="share the cache with replays of the same salt (default: a random one)"
    )


def run(arguments: argparse.Namespace) -> int:
    from akv.lab.conversation import Conversation
    from akv.lab.errors import LabError
    from akv.lab.policies import read_policy
    from akv.lab.replay import Replay, load_renderer
    from akv.lab.replay_report import print_as_it_runs, to_json
    from akv.lab.server import Server
    from akv.lab.terminal import one_line
    from akv.lab.traces import read_run

    try:
        policy = read_policy(arguments.policy)
        recorded = read_run(arguments.trace, arguments.run)
        server = Server.connect(arguments.url, arguments.api_key)
        tokenizer = arguments.tokenizer or server.root
        renderer = load_renderer(tokenizer)
        policy = policy.for_model(tokenizer, server.window_tokens)
        replay = Replay(recorded, Conversation(server, policy, arguments.cache_salt), renderer.count_reply)
    except LabError as error:
        raise CommandError(one_line(str(error))) from error

    if policy.drops_tool_results_only and not any(message["role"] == "tool" for message in recorded.messages):
        advice = "If its results are user messages, add results=user"
        print(f"akv replay: this run has no tool results, so {policy.name} removes nothing. {advice}", file=sys.stderr)
    if arguments.json:
        while replay.step():
            pass
        print(json.dumps(to_json(replay), indent=2))
    else:
        print_as_it_runs(replay)
    if replay.error:
        raise CommandError(one_line(f"stopped at turn {len(replay.turns) + 1} of {len(replay.plan)}: {replay.error}"))
    return 0
