"""All that a warm request costs apart from the model, which here is one tiny layer behind the real tokenizer."""

import json
import tempfile
import time
from collections.abc import Iterator
from itertools import count
from statistics import median
from typing import Any

from transformers import LlamaConfig, LlamaForCausalLM

from versus.setup import PROSE, Setup
from versus.table import Row

_HISTORY_TOKENS, _PAGE_CHARACTERS, _KEEP = 100_000, 2000, 8


def warm_request(setup: Setup) -> Iterator[Row]:
    tokenizer, history_tokens = setup.renderer.tokenizer, setup.scaled(_HISTORY_TOKENS)
    messages = [{"role": "system", "content": "You read files."}, {"role": "user", "content": "Read them all."}]
    for page in count():
        if len(setup.renderer.render(messages, stable=True).tokens) >= history_tokens:
            break
        messages += _turn(page, PROSE[page * _PAGE_CHARACTERS % len(PROSE) :][:_PAGE_CHARACTERS])
    text = tokenizer.decode(setup.renderer.render(messages, stable=True).tokens)

    with tempfile.TemporaryDirectory() as folder:
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=history_tokens + 8192, **shape)
        LlamaForCausalLM(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        with setup.akv(model=folder, cache_tokens=4 * config.max_position_embeddings) as server:
            for name, drops in (("no operations", False), ("a drop each turn", True)):
                history, requests_ms, tokenising_ms = list(messages), [], []
                server.ask(history, 1, **_operations(history) if drops else {})
                for number in range(2 * setup.rounds):
                    history += _turn(page + number, setup.words(8))
                    timing = server.ask(history, 1, **_operations(history) if drops else {})
                    requests_ms.append(1000 * timing.whole_s)
                    started = time.perf_counter()
                    tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
                    tokenising_ms.append(1000 * (time.perf_counter() - started))
                afresh_ms = median(tokenising_ms)
                yield Row(
                    f"warm request on {history_tokens:,} tokens, {name}",
                    "ms",
                    median(requests_ms),
                    afresh_ms / 10 + 20,
                    f"20 ms + a tenth of tokenising ({afresh_ms:.0f} ms)",
                    target=1,
                    details={"messages": len(history), "requests_ms": requests_ms, "tokenising_ms": tokenising_ms},
                )


def _turn(page: int, text: str) -> list[dict[str, Any]]:
    function = {"name": "read", "arguments": json.dumps({"page": page})}
    return [
        {"role": "assistant", "tool_calls": [{"id": f"call-{page}", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": f"call-{page}", "content": text},
    ]


def _operations(messages: list[dict[str, Any]]) -> dict[str, Any]:
    results = [index for index, message in enumerate(messages) if message["role"] == "tool"]
    drops = {str(after): [dropped] for dropped, after in zip(results, results[_KEEP:], strict=False)}
    return {"drop_message": drops, "reposition": results[_KEEP:]}
