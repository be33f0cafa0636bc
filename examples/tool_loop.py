"""A tool loop that keeps only the last two results in the model's context.

Start a server with `akv serve HuggingFaceTB/SmolLM2-135M-Instruct`, then give this script its URL and model:

    python examples/tool_loop.py http://127.0.0.1:8000 HuggingFaceTB/SmolLM2-135M-Instruct
"""

import json
import sys

from akv.agent import CachePolicy, GeneratedMessage, ToolCall
from akv.agent.backends import send_chat_request
from akv.agent.policies import TurnReposition, TurnSelection, TurnTrigger


def read_log(day: int) -> str:
    return "\n".join(f"day {day}, {hour:02}:00, {(day * 7 + hour) % 23} errors" for hour in range(0, 24, 2))


url, model = sys.argv[1:]
policy = CachePolicy(trigger=TurnTrigger(), selector=TurnSelection(2), reposition=TurnReposition(after=3))
history = None
messages = [{"role": "user", "content": "Read the logs and say which hour was worst."}]
note = None

for day in range(1, 7):
    # The calls are scripted so that the smallest model can run this. An agent would take `result.message.tool_calls`.
    call = ToolCall(f"call-{day}", "read_log", json.dumps({"day": day}))
    messages.append(GeneratedMessage(note, (call,)).as_openai())
    messages.append({"role": "tool", "tool_call_id": call.id, "content": read_log(**json.loads(call.arguments))})

    # `messages` only ever grows. The policy adds what to drop, and the server carries it out in its cache.
    request = {"model": model, "messages": messages, "stream": True, "max_completion_tokens": 12, "temperature": 0}
    request, history = policy.process(request, cache_operation_history=history)
    result = send_chat_request(url, request)

    note = result.message.content
    tokens = result.usage["prompt_tokens_details"]
    print(f"sent {tokens['history_tokens']}, active {tokens['active_tokens']}, computed {tokens['computed_tokens']}")

print("dropped after each message:", request["drop_message"])
