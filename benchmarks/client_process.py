"""How long `CachePolicy.process` takes on a long history, in units of one `json.dumps` of the same request.

python benchmarks/client_process.py
"""

import json
import time
from dataclasses import replace
from pathlib import Path

from machine import describe

from akv.agent import CacheOperation, CachePolicy
from akv.agent.policies import TurnReposition, TurnSelection, TurnTrigger

POLICY = CachePolicy(trigger=TurnTrigger(), selector=TurnSelection(12), reposition=TurnReposition())
TEXTS = {  # about 10 kB of JSON each
    "prose": "Nothing here needs an escape. " * 327,
    "code": Path(json.__file__).read_text(encoding="utf-8")[:9450],
    "Japanese": "ここには何も問題がありません。" * 109,
}
REPEATS = 15


def request_of(turns: int, text: str) -> dict:
    messages = [{"role": "system", "content": "You read files."}, {"role": "user", "content": "Read them all."}]
    for turn in range(turns):
        function = {"name": "read", "arguments": json.dumps({"path": f"file-{turn}.py"})}
        calls = [{"id": f"call-{turn}", "type": "function", "function": function}]
        messages.append({"role": "assistant", "content": None, "tool_calls": calls})
        messages.append({"role": "tool", "tool_call_id": f"call-{turn}", "content": f"# {turn}\n{text}"})
    return {"model": "m", "messages": messages, "stream": True}


def cpu_seconds(function, *arguments, **keywords) -> float:
    started = time.process_time()
    function(*arguments, **keywords)
    return time.process_time() - started


def measure(turns: int, text: str) -> str:
    # What `POLICY` would have left by the turn before: one operation a turn.
    _, history = CachePolicy().process(request_of(turns - 1, text))
    operations = [CacheOperation(2 * turn + 1, (2 * turn - 23,) * (turn > 12), True) for turn in range(1, turns)]
    history = replace(history, operations=operations)

    request = request_of(turns, text)
    pairs = [
        (cpu_seconds(json.dumps, request), cpu_seconds(POLICY.process, request, cache_operation_history=history))
        for _ in range(REPEATS)
    ]
    dumps_s, process_s = map(min, zip(*pairs, strict=True))
    size = f"{len(request['messages']):>8,} {len(json.dumps(request)) / 1e6:>5.1f}"
    return f"{size} {dumps_s * 1e3:>10.1f} {process_s * 1e3:>10.1f} {process_s / dumps_s:>6.2f}"


if __name__ == "__main__":
    print(f"{describe()}; CPU time, best of {REPEATS}")
    print("results  messages    MB   dumps ms process ms  ratio")
    for name, turns in ("prose", 249), ("prose", 499), ("prose", 999), ("code", 999), ("Japanese", 999):
        print(f"{name:<8} {measure(turns, TEXTS[name])}")
