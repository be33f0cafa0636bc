"""A model's chat template, and what trying it out shows about it."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from akv.prompt.errors import PromptError
from akv.prompt.messages import Message, Tool

# Template variables share a namespace with these, and a request must not reach them: one replaces the template.
_RESERVED = {"messages", "conversations", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}


@dataclass(frozen=True, slots=True)
class Template:
    """A template with everything but the messages filled in."""

    tokenizer: PreTrainedTokenizerBase
    source: str
    tools: list[Tool]
    variables: Mapping[str, Any]

    def __post_init__(self) -> None:
        for name in sorted(_RESERVED & self.variables.keys()):
            raise PromptError(f"chat_template_kwargs cannot set {name!r}.", f"chat_template_kwargs.{name}")

    def write(self, messages: list[Message], *, generation_prompt: bool) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tools=[*self.tools] or None,
                chat_template=self.source,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **self.variables,
            )
        except Exception as error:  # a template is a program, and fails on unexpected input with any exception
            raise PromptError(f"The model's chat template refuses these messages: {error}", "messages") from error
        return str(text)


@dataclass(frozen=True, slots=True)
class Habits:
    writes_tools: bool
    writes_calls: bool
    writes_malformed_arguments: bool
    writes_results: bool
    turn_end: str  # what follows a user's text


def find_habits(tokenizer: PreTrainedTokenizerBase, source: str) -> Habits:
    """Templates declare nothing, so each is given short histories with a word in one place, to see if it comes out."""
    word, call_id = "akvprobe", "call00001"

    def attempt(*messages: Message, description: str = "Looks.") -> str:
        parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
        tool = {"type": "function", "function": {"name": "look", "description": description, "parameters": parameters}}
        try:
            return Template(tokenizer, source, [tool], {}).write(list(messages), generation_prompt=False)
        except PromptError:
            return ""

    def call(arguments: object) -> Message:
        calls = [{"id": call_id, "type": "function", "function": {"name": "look", "arguments": arguments}}]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    user = {"role": "user", "content": "Look."}
    return Habits(
        writes_tools=word in attempt(user, description=word),
        writes_calls=word in attempt(user, call({"key": word})),
        writes_malformed_arguments=word in attempt(user, call(word)),
        writes_results=word in attempt(user, call({}), {"role": "tool", "tool_call_id": call_id, "content": word}),
        turn_end=attempt({"role": "user", "content": word}).partition(word)[2],
    )
