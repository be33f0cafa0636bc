"""An ordinary tool loop on the OpenAI SDK. One argument, `http_client=`, keeps it inside the model's window.

Start a server with `akv serve HuggingFaceTB/SmolLM2-135M-Instruct`, then give this script its URL and model:

    python examples/transport.py http://127.0.0.1:8000 HuggingFaceTB/SmolLM2-135M-Instruct
"""

import json
import sys

from openai import OpenAI

from akv.agent.transports import PolicyClient

DAYS = ["mon", "tue", "wed", "thu", "fri"]
PARAMETERS = {
    "type": "object",
    "properties": {"day": {"enum": DAYS}},
    "required": ["day"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "read_log", "parameters": PARAMETERS, "strict": True}}]


def read_log(day: str) -> str:
    return "\n".join(f"{day} {hour:02}:00, {(DAYS.index(day) * 7 + hour) % 23} errors" for hour in range(0, 24, 3))


url, model = sys.argv[1:]
client = OpenAI(base_url=f"{url}/v1", api_key="unused", http_client=PolicyClient("rolling:keep=2,drop=turns"))
messages = [{"role": "user", "content": "Read each day's log and say which hour was worst."}]

for _ in range(8):
    # `tool_choice` makes even the smallest model call the tool.
    reply = client.chat.completions.create(
        model=model, messages=messages, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, temperature=0
    )
    message = reply.choices[0].message
    messages.append(message)
    for call in message.tool_calls:
        result = read_log(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    tokens = reply.usage.prompt_tokens_details
    print(f"sent {tokens.history_tokens}, active {tokens.active_tokens}, computed {tokens.computed_tokens}")
