"""Milliseconds to render a long agent history, first seen and seen but for its last round.

Each template is given the model's tokenizer, with the template's markers added as control tokens. `whole` is one
`apply_chat_template` with its tokenising, and `budget` is a tenth of that tokenising plus 20 ms. A warm figure includes
parsing the request's JSON, and is the median over requests that each add a round.
"""

import argparse
import json
import random
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import machine
from transformers import AutoTokenizer

from akv.prompt import Renderer

MARKER = re.compile(r"<[|\uff5c][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|\]~!?b[\[\]]|\[e~\[")
WORDS = ["the", "file", "holds", "a", "list", "of", "orders", "and", "their", "totals", "in", "report.py", "17", "\n"]
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string", "description": "Which file."}}}
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Reads a file.", "parameters": PARAMETERS}}]
WARM_REQUESTS = 5


def history(count: int, words: int) -> list[dict[str, Any]]:
    """Four calls with their results, then an answer and a new question, over and over."""
    choose = random.Random(0)

    def say(role: str, **more: object) -> dict[str, Any]:
        return {"role": role, "content": " ".join(choose.choices(WORDS, k=words)), **more}

    messages = [say("system"), say("user")]
    for number in range(1, count // 2):
        call_id, function = f"{number:09}", {"name": "read", "arguments": json.dumps({"path": f"{number}.txt"})}
        if number % 5:
            calls = [{"id": call_id, "type": "function", "function": function}]
            messages += [{"role": "assistant", "content": "", "tool_calls": calls}, say("tool", tool_call_id=call_id)]
        else:
            messages += [say("assistant"), say("user")]
    return messages


def timed(clock: Callable[[], float], work: Callable[[], Any]) -> tuple[float, Any]:
    start = clock()
    result = work()
    return 1000 * (clock() - start), result


def serve(renderer: Renderer, body: str, stable: bool) -> int:
    prompt = renderer.render(json.loads(body), TOOLS, stable=stable)
    return len(prompt.tokens) + len(prompt.opening)


def measure(model: str, template: Path | None, messages: list[dict[str, Any]], clock: Callable[[], float]) -> str:
    tokenizer = AutoTokenizer.from_pretrained(model)
    if template:
        tokenizer.chat_template = template.read_text(encoding="utf-8")
        tokenizer.add_tokens(sorted(set(MARKER.findall(tokenizer.chat_template))), special_tokens=True)
    bodies = [json.dumps(messages[: len(messages) - 2 * back]) for back in reversed(range(WARM_REQUESTS + 1))]
    figures = {}
    for stable in (True, False):
        renderer = Renderer(tokenizer)
        cold, *warm = (timed(clock, partial(serve, renderer, body, stable))[0] for body in bodies)
        figures[stable] = cold, statistics.median(warm)
    # The calls' arguments are objects here, as templates expect.
    parsed = json.loads(bodies[-1], object_hook=lambda o: o | {k: json.loads(o[k]) for k in o.keys() & {"arguments"}})
    write = partial(tokenizer.apply_chat_template, parsed, TOOLS, add_generation_prompt=True, tokenize=False)
    write_ms, text = timed(clock, write)
    encode_ms, tokens = timed(clock, partial(tokenizer.encode, text, add_special_tokens=False, verbose=False))
    whole_ms, (cold, warm) = write_ms + encode_ms, figures[True]
    cells = [f"{len(tokens):,}", f"{whole_ms:,.0f}", f"{cold:,.0f}", f"{cold / whole_ms:.2f}", f"{warm:.0f}"]
    cells += [f"{warm / whole_ms:.3f}", f"{figures[False][1]:,.0f}", f"{encode_ms / 10 + 20:.0f}"]
    return f"| {template.stem if template else model} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="*", type=Path, help="Jinja files; by default, the model's own template")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--messages", type=int, default=2000)
    parser.add_argument("--words", type=int, default=30, help="in each text")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    arguments = parser.parse_args()

    clock = time.process_time if arguments.cpu_time else time.perf_counter
    messages = history(arguments.messages, arguments.words)
    print(f"{machine.describe()}; {len(messages):,} messages\n")
    print("| template | tokens | whole | stable, cold | of whole | stable, warm | of whole | plain, warm | budget |")
    print("|---" * 9 + "|")
    for template in arguments.templates or [None]:
        print(measure(arguments.model, template, messages, clock), flush=True)


if __name__ == "__main__":
    main()
