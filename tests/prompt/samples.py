"""Small templates with the habits of real ones, and histories to give them."""

import json
from itertools import pairwise

from hypothesis import strategies as st

from akv.prompt import Renderer
from tests.tiny import TEMPLATE, tiny_tokenizer

# As Qwen3: looks ahead, merges neighbouring results, and strips the reasoning that precedes the last user message.
MERGING = """
{%- set ns = namespace(last_user=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.last_user = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>tools\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{# not a loop: {% for m in messages %} #}
{% for m in messages %}
    {% if m.role == 'tool' %}
        {{- '<|im_start|>user' if loop.previtem.role != 'tool' else '' }}
        {{- '\n<result>' + m.content + '</result>' }}
        {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' else '' -}}
        {% continue %}
    {% endif %}
    {{- '<|im_start|>' + m.role + '\n' }}
    {%- if m.reasoning_content and loop.index0 > ns.last_user %}<think>{{ m.reasoning_content }}</think>{% endif %}
    {{- m.content }}
    {%- for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}
    {{- '<|im_end|>\n' -}}
{% endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' }}"""

# As Llama 3.1 with tools: writes the first two messages before its loop.
OPENING = (
    "{% set all = messages if messages[0].role == 'system' else [{'content': ''}] + messages %}"
    "{{ '<|endoftext|><|im_start|>system\n' + all[0].content | trim + '<|im_end|>' }}"
    "{{ '<|im_start|>user\n' + tools | tojson + all[1].content | trim + '<|im_end|>' }}"
    "{% for m in all[2:] %}{{ '<|im_start|>' + m.role + '\n' + m.content | trim + '<|im_end|>' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}"
)

# As Mistral: moves the system text into the last message.
MOVING = (
    "{% for m in messages[1:] %}[{{ m.role }}]"
    "{{ messages[0].content if loop.last else '' }}{{ m.content }}<|im_end|>{% endfor %}"
)

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "read",
            "description": "Reads a file.",
            "parameters": {"type": "object", "properties": {"path": {"type": "string", "description": "Which."}}},
        },
    }
]


def make(template=TEMPLATE, added=()):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    tokenizer.bos_token = "<|endoftext|>"
    tokenizer.add_tokens(list(added))
    return Renderer(tokenizer), tokenizer


def spans(prompt, tokenizer):
    """The text of each message, then of the generation prompt."""
    ends = [0, *prompt.message_ends, len(prompt.tokens)]
    return [tokenizer.decode(prompt.tokens[start:stop]) for start, stop in pairwise(ends)]


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *arguments, **more):
    calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": "read", "arguments": each}}
        for number, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": content, **({"tool_calls": calls} if calls else {}), **more}


def result(content, number=0):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "content": content}


texts = st.lists(
    st.sampled_from(["a", " b", "\n", "é", "東京", "🙂", '"', "<|im_end|>", "<|im_start|>user\n", "<|im_", "{{ 1 }}"]),
    max_size=5,
).map("".join)


@st.composite
def agent_histories(draw):
    messages = [system(draw(texts))] if draw(st.booleans()) else []
    messages.append(user(draw(texts)))
    for calls in draw(st.lists(st.integers(0, 3), max_size=5)):
        arguments = [draw(texts | texts.map(lambda text: json.dumps({"path": text}))) for _ in range(calls)]
        messages.append(assistant(draw(texts).lstrip(), *arguments, reasoning=draw(texts)))
        messages += [result(draw(texts), number) for number in range(calls)] or [user(draw(texts))]
    return messages
