"""A tool loop that keeps only the last two results in the model's context.

Start a server with `akv serve HuggingFaceTB/SmolLM2-135M-Instruct`, then give this script its URL and model:

    python examples/tool_loop.py http://127.0.0.1:8000 HuggingFaceTB/SmolLM2-135M-Instruct

That model is enough to show the cache at work, but too small to choose or answer sensibly.
"""

import json
import sys

from akv.agent import CachePolicy
from akv.agent.backends import send_chat_request
from akv.agent.policies import TurnReposition, TurnSelection, TurnTrigger

DAY = {"type": "object", "properties": {"day": {"enum": [1, 2, 3, 4, 5, 6]}}, "required": ["day"]}
TOOLS = [{"type": "function", "function": {"name": "read_log", "parameters": DAY | {"additionalProperties": False}}}]


def read_log(day: int) -> str:
    return "\n".join(f"day {day}, {hour:02}:00, {(day * 7 + hour) % 23} errors" for hour in range(0, 24, 3))


url, model = sys.argv[1:]
policy = CachePolicy(trigger=TurnTrigger(), selector=TurnSelection(2), reposition=TurnReposition(after=3))
history = None
messages = [{"role": "user", "content": "Read the logs of days 1 to 6, and say which hour was worst."}]
settings = {"model": model, "stream": True, "temperature": 0, "max_tokens": 96, "parallel_tool_calls": False}

# The smallest model has to be told when to call. With a larger one, use "auto" until a reply has no calls.
for tool_choice in ["required"] * 6 + ["none"]:
    # `messages` only ever grows. The policy adds what to drop, and the server carries it out in its cache.
    request = {**settings, "messages": messages, "tools": TOOLS, "tool_choice": tool_choice}
    request, history = policy.process(request, cache_operation_history=history)
    result = send_chat_request(url, request)
    tokens = result.usage["prompt_tokens_details"]
    print(f"sent {tokens['history_tokens']}, active {tokens['active_tokens']}, computed {tokens['computed_tokens']}")

    messages.append(result.message.as_openai())
    for call in result.message.tool_calls:
        print(f"  {call.name}({call.arguments})")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": read_log(**json.loads(call.arguments))})

print("dropped after each message:", request["drop_message"])
print("answer:", ascii(result.message.content))
