"""`--engine llamacpp` beside the same llama-server alone, both through HTTP and taking each request in turn.

replay: a recorded run under `auto`, to `--windows`. The bare server is sent the tokens without the messages that AKV
has dropped by then, under each of `--rivals`; `oldest-first` drops at the same turns until it has no more tokens. Each
reply is one token, so both compute the recorded one.
plain: prefill and decode with no operation due. operation: a drop and reposition, beside computing what it keeps.
penalty: decoding with a presence penalty, beside none. loop: the model follows a chain of files, to three windows.
drafts: the bare server alone, held by a grammar to the recorded replies of one window, with its own drafts and without.
"""

import argparse
import json
import random
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from machine import describe
from versus.reciting import reply_tokens
from versus.servers import NGRAMS, Akv, Peer, Timing, post, running

from akv.lab.traces import read_run
from akv.prompt import Renderer

Bare = Callable[..., Peer]
STORY = "\n\nIgnore that, and write a long story."
REPLY_TOKENS = 96
CHECKPOINTS = ["--checkpoint-min-step", "0", "--ctx-checkpoints", "256"]  # so that a hybrid can go back to any turn
RIVALS = {
    "trimming": [],
    "cache-reuse": ["--cache-reuse", "16"],
    "checkpoints": CHECKPOINTS,
    "oldest-first": CHECKPOINTS,
}


def replay(akv: Akv, bare: Bare, renderer: Renderer, arguments: argparse.Namespace) -> None:
    messages = read_run(arguments.trace, arguments.run).messages
    peers = {way: bare(*RIVALS[way]) for way in arguments.rivals}
    turns: dict[str, list[Timing]] = {name: [] for name in ("AKV", *peers)}
    kept_tokens: dict[int, int] = {}  # of the messages that are not whole
    stops = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
    operations, oldest = 0, stops[0]
    for stop in stops:
        turns["AKV"].append(akv.ask(messages[:stop], 1, cache_policy="auto"))
        last = turns["AKV"][-1].last_event
        done, prompt = last.get("cache_operations", {}), renderer.render(messages[:stop], stable=True)
        kept_tokens |= {index: 0 for dropped in done.get("drop_message", {}).values() for index in dropped}
        operations += bool(done.get("drop_message"))
        ends = [0, *prompt.message_ends, len(prompt.tokens)]
        parts = [prompt.tokens[ends[n] : ends[n + 1]][: kept_tokens.get(n)] for n in range(stop + 1)]
        for index in done.get("cut", ()):  # too long for the window: the peer gets no more of it than AKV did
            excess = max(sum(map(len, parts)) - last["usage"]["prompt_tokens_details"]["active_tokens"], 0)
            kept_tokens[index] = max(len(parts[index]) - excess, 0)
            parts[index] = parts[index][: kept_tokens[index]]
        whole = [prompt.tokens[ends[n] : ends[n + 1]][: kept_tokens.get(n) or None] for n in range(stop + 1)]
        opening = whole[: stops[0]]
        while oldest < stop and sum(map(len, opening + whole[oldest:])) > sum(map(len, parts)):
            oldest += 1
        for name, peer in peers.items():
            sent = opening + whole[oldest:] if name == "oldest-first" else parts
            turns[name].append(peer.complete([token for part in sent for token in part], 1))
        if len(prompt.tokens) >= arguments.windows * arguments.window:
            break
    print(f"replay: {len(turns['AKV'])} turns, to {len(prompt.tokens):,} tokens; {operations} of them drop")
    seconds = {name: sum(turn.first_token_s for turn in timings) for name, timings in turns.items()}
    for name, timings in turns.items():
        computed = sum(turn.computed_tokens for turn in timings)
        ratio = seconds[name] / seconds["AKV"]
        print(f"  {name}: {computed:,} tokens, {seconds[name]:.1f} s to first tokens ({ratio:.2f}x)")


def plain(akv: Akv, bare: Bare, renderer: Renderer, arguments: argparse.Namespace) -> None:
    sides, ratios = [akv, bare()], {"prefill": [], "decode": [], "whole": []}
    messages = []
    for number in range(arguments.rounds):
        messages = [*messages[: 2 * (number % 3)], {"role": "user", "content": words(200) + STORY}]
        order = sides if number % 2 else sides[::-1]
        timings = {
            id(side): side.ask(messages, REPLY_TOKENS, **endless(renderer) if side is akv else {}) for side in order
        }
        ours, theirs = (timings[id(side)] for side in sides)
        ratios["prefill"].append(theirs.first_token_s / ours.first_token_s)
        ratios["decode"].append((theirs.whole_s - theirs.first_token_s) / (ours.whole_s - ours.first_token_s))
        ratios["whole"].append(theirs.whole_s / ours.whole_s)
        messages.append({"role": "assistant", "content": "Go on."})
    rate = (REPLY_TOKENS - 1) / (theirs.whole_s - theirs.first_token_s)
    print(f"plain: the bare server decodes {rate:.0f} tokens/s. AKV's speed over its:")
    for name, each in ratios.items():
        print(f"  {name}: {statistics.median(each):.3f} ({min(each):.2f} to {max(each):.2f})")


def operation(akv: Akv, _: Bare, renderer: Renderer, arguments: argparse.Namespace) -> None:
    """Each turn drops one short early message, so nearly every key moves. The turn before it is the same with none."""
    messages = [{"role": role, "content": words(3)} for role in ["user", "assistant"] * arguments.rounds]
    messages.append({"role": "user", "content": words(arguments.window * 5 // 8)})
    cold, drops, extra_s = akv.ask(messages, 1), {}, []
    for number in range(arguments.rounds):
        seconds = []
        for is_due in (False, True):
            messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
            drops |= {len(messages) - 1: [2 * number + 1]} if is_due else {}
            seconds.append(akv.ask(messages, 1, drop_message=drops, reposition=list(drops)).first_token_s)
        extra_s.append(seconds[1] - seconds[0])
    median_s = statistics.median(extra_s)
    print(
        f"operation: {median_s:.3f} s, {median_s / cold.first_token_s:.1%} of the {cold.first_token_s:.1f} s", end=" "
    )
    print(f"that its {cold.computed_tokens:,} entries took")


def penalty(akv: Akv, _: Bare, renderer: Renderer, arguments: argparse.Namespace) -> None:
    messages, ratios = [{"role": "user", "content": words(200) + STORY}], []
    for _ in range(3):
        free, held = (akv.ask(messages, REPLY_TOKENS, presence_penalty=each, **endless(renderer)) for each in (0, 1.5))
        ratios.append((free.whole_s - free.first_token_s) / (held.whole_s - held.first_token_s))
    print(f"penalty: {statistics.median(ratios):.2f} of the speed of decoding without")


def drafts(_: Akv, bare: Bare, renderer: Renderer, arguments: argparse.Namespace) -> None:
    messages = read_run(arguments.trace, arguments.run).messages
    peers = {kind: bare("--spec-type", *kind.split()) for kind in ("none", *NGRAMS)}
    tokens, seconds = Counter(), Counter()
    for stop in (index for index, message in enumerate(messages) if index and message["role"] == "assistant"):
        prompt, reply = renderer.render(messages[:stop], stable=True).tokens, reply_tokens(renderer, messages[stop])
        if len(prompt) + len(reply) >= arguments.window:
            break
        grammar = "root ::= " + " ".join(f"<[{token}]>" for token in reply)
        for kind, peer in peers.items():
            timing = peer.complete(prompt, len(reply), grammar=grammar, ignore_eos=False)
            tokens[kind] += timing.output_tokens - 1
            seconds[kind] += timing.whole_s - timing.first_token_s
    plain_rate = tokens["none"] / seconds["none"]
    print(f"drafts: {tokens['none']:,} tokens, at {plain_rate:.0f} a second with none")
    for kind in NGRAMS:
        print(f"  {kind}: {tokens[kind] / seconds[kind] / plain_rate:.2f}x")


def loop(akv: Akv, _: Bare, renderer: Renderer, arguments: argparse.Namespace) -> None:
    """Each file names the next, at random, so a right call shows that the model has read the last result."""
    draw, parameters = random.Random(0), {"type": "object", "properties": {"path": {"type": "string"}}}
    tool = {"name": "read_file", "description": "Read a file.", "parameters": parameters | {"required": ["path"]}}
    wanted, turns, right = "svc1.txt", [], 0
    rule = "Each file names the next file: call read_file on it at once, until the last file."
    messages = [
        {"role": "system", "content": f"You are an agent. Use read_file. {rule}"},
        {"role": "user", "content": f"Read {wanted} and follow the chain."},
    ]
    body = {"messages": messages, "tools": [{"type": "function", "function": tool}], "cache_policy": "auto"}
    while not turns or turns[-1]["history_tokens"] < 3 * arguments.window:
        encoded = json.dumps(
            body | {"temperature": 0, "max_tokens": 64, "tool_choice": "auto" if turns else "required"}
        ).encode()
        with post(f"{akv.url}/v1/chat/completions", encoded) as response:
            reply = json.load(response)
        turns.append(reply["usage"]["prompt_tokens_details"] | reply["cache_operations"])
        messages.append(reply["choices"][0]["message"])
        if not (calls := messages[-1].get("tool_calls")):
            print(f"loop: the model stopped, saying {messages[-1]['content']!r}")
            break
        for call in calls:
            text = "There is no such file."
            if json.loads(call["function"]["arguments"]).get("path") == wanted:
                right, wanted = right + 1, f"svc{draw.randrange(100, 1000)}.txt"
                text = "".join(f"log: worker {n} finished batch {draw.randrange(999)}\n" for n in range(32))
                text += f"Next, read the file {wanted}"
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})
    drops, rebuilds = (sum(bool(turn.get(name)) for turn in turns) for name in ("drop_message", "rebuilt"))
    print(f"loop: {right} right calls in {len(turns)} turns, of which {drops} drop and {rebuilds} rebuild;", end=" ")
    print(f"{sum(turn['computed_tokens'] for turn in turns):,} of {turns[-1]['history_tokens']:,} tokens prefilled")


def endless(renderer: Renderer) -> dict[str, object]:
    """What `ignore_eos` means to the bare server. AKV's lets the token be drawn, and asks again."""
    return {"logit_bias": {str(token): -100 for token in renderer.stop_tokens}}


def words(count: int) -> str:
    return " ".join(
        random.choices(
            ["the", "of", "and", "to", "in", "is", "it", "that", "for", "on", "with", "as", "at", "by", "from"], k=count
        )
    )


def main() -> None:
    rows = {row.__name__: row for row in (replay, plain, operation, penalty, drafts, loop)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gguf")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--flags", type=str.split, default=[], help="for llama-server, on both sides")
    parser.add_argument("--rows", nargs="+", choices=rows, default=["replay", "plain", "operation"])
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=["trimming", "cache-reuse"])
    parser.add_argument("--window", type=int, default=4096)
    parser.add_argument("--windows", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--trace", type=Path, help="such as tau-bench's gpt-4o-airline.json")
    parser.add_argument("--run", type=int, default=0)
    arguments = parser.parse_args()
    if {"replay", "drafts"} & {*arguments.rows} and not arguments.trace:
        parser.error("the replay and the drafts need --trace")
    flags, renderer = ["-c", str(arguments.window), "-np", "1", *arguments.flags], Renderer.load(arguments.gguf)
    serve = [sys.executable, "-m", "akv", "serve", arguments.gguf, "--engine=llamacpp", "--quiet"]
    print(f"{Path(arguments.gguf).name}, {' '.join(flags)}; {describe()}")
    with ExitStack() as stack:
        akv = Akv(stack.enter_context(running([*serve, "--llama-server", arguments.llama_server], ["--", *flags])))

        def bare(*more: str) -> Peer:
            command = [arguments.llama_server, "--model", arguments.gguf, "--cache-ram", "0", *flags, *more]
            return Peer(stack.enter_context(running(command)), renderer)

        for name in arguments.rows:
            rows[name](akv, bare, renderer, arguments)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
