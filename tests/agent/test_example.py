import ast
import json
import re
import subprocess
import sys
from pathlib import Path

from akv.lab.server import Server

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, url):
    """The tokens sent, active and computed at each request, the model's calls, and the last `drop_message`."""
    command = [sys.executable, EXAMPLES / name, url, Server.connect(url).model]
    output = subprocess.check_output(command, text=True)
    rows = [map(int, row) for row in re.findall(r"^sent (\d+), active (\d+), computed (\d+)", output, re.MULTILINE)]
    calls = [(tool, json.loads(text)) for tool, text in re.findall(r"^  (\w+)\((.*?)\)$", output, re.M | re.DOTALL)]
    dropped = ast.literal_eval(re.search(r"dropped after each message: (.*)", output)[1])
    return *zip(*rows, strict=True), calls, dropped


def test_the_tool_loop_outgrows_the_window_and_computes_nothing_twice(tiny_url):
    sent, active, computed, calls, dropped = run("tool_loop.py", tiny_url)
    assert [tool for tool, _ in calls] == ["read_log"] * 6
    assert sent[-1] > Server.connect(tiny_url).window_tokens > max(active)
    assert sum(computed) <= sent[-1]
    assert dropped == {"6": [2], "8": [4], "10": [6], "12": [8]}


def test_the_result_that_the_model_names_leaves_the_servers_cache(tiny_url):
    sent, active, computed, calls, dropped = run("model_drop.py", tiny_url)
    assert [tool for tool, _ in calls] == ["read_log", "read_log", "drop_context"]
    assert dropped == {"6": calls[-1][1]["message_ids"]}
    assert sent[:-1] == active[:-1]
    assert active[-1] < sent[-1]
    assert sum(computed) <= sent[-1]
