import re
import subprocess
import sys
from pathlib import Path

from akv.lab.server import Server

EXAMPLE = Path(__file__).parents[2] / "examples" / "tool_loop.py"


def test_the_tool_loop_outgrows_the_window_and_computes_nothing_twice(tiny_url):
    server = Server.connect(tiny_url)
    output = subprocess.check_output([sys.executable, EXAMPLE, tiny_url, server.model], text=True)

    turns = [tuple(map(int, row)) for row in re.findall(r"sent (\d+), active (\d+), computed (\d+)", output)]
    sent, active, computed = zip(*turns, strict=True)
    assert len(turns) == 6
    assert sent[-1] > server.window_tokens > max(active)
    assert sum(computed) <= sent[-1]
    assert "{'6': [2], '8': [4], '10': [6], '12': [8]}" in output
