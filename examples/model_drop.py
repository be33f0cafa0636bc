"""An agent that chooses for itself which results to drop.

Start a server with `akv serve HuggingFaceTB/SmolLM2-135M-Instruct`, then give this script its URL and model:

    python examples/model_drop.py http://127.0.0.1:8000 HuggingFaceTB/SmolLM2-135M-Instruct

That model is enough to show the cache at work, but too small to choose or answer sensibly.
"""

import json
import sys

from akv.agent import CachePolicy
from akv.agent.backends import send_chat_request
from akv.agent.policies import DropContextTool, ModelReposition, ModelSelection, ModelTrigger, label_results

DAY = {"type": "object", "properties": {"day": {"enum": [1, 2]}}, "required": ["day"], "additionalProperties": False}


def read_log(day: int) -> str:
    return "\n".join(f"day {day}, {hour:02}:00, {(day * 7 + hour) % 23} errors" for hour in range(0, 24, 6))


url, model = sys.argv[1:]
drop = DropContextTool()
policy = CachePolicy(trigger=ModelTrigger(drop), selector=ModelSelection(drop), reposition=ModelReposition(drop))
history = None
messages = [{"role": "user", "content": "Read both days' logs, then drop the calmer one."}]
tools = [{"type": "function", "function": {"name": "read_log", "parameters": DAY}}, drop.schema]
settings = {"model": model, "stream": True, "temperature": 0, "max_tokens": 128, "parallel_tool_calls": False}

# The smallest model has to be told which tool to call when, and be held to ids that exist. With a larger one, leave
# the schema as it is, and use "auto" until a reply has no calls.
steps = [{"type": "function", "function": {"name": name}} for name in ("read_log", "read_log", drop.name)] + ["none"]
tools[1]["function"]["parameters"]["properties"]["message_ids"] |= {"items": {"enum": [2, 4]}, "maxItems": 1}

for tool_choice in steps:
    request = {**settings, "messages": label_results(messages), "tools": tools, "tool_choice": tool_choice}
    request, history = policy.process(request, cache_operation_history=history)  # follows the receipts
    result = send_chat_request(url, request)
    tokens = result.usage["prompt_tokens_details"]
    print(f"sent {tokens['history_tokens']}, active {tokens['active_tokens']}, computed {tokens['computed_tokens']}")

    results = []
    for call in result.message.tool_calls:
        print(f"  {call.name}({call.arguments})")
        if call.name == drop.name:  # `messages` is still the history before the call
            content = json.dumps(drop.execute(call.arguments, messages=messages, cache_operation_history=history))
        else:
            content = read_log(**json.loads(call.arguments))
        results.append({"role": "tool", "tool_call_id": call.id, "content": content})
    messages += [result.message.as_openai(), *results]

print("dropped after each message:", request.get("drop_message"))
print("answer:", ascii(result.message.content))
