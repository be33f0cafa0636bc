"""From a history to its tokens."""

import datetime
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any, Self

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from akv.prompt.errors import PromptError
from akv.prompt.messages import Message, normalise_messages, normalise_tools
from akv.prompt.ownership import find_message_ends
from akv.prompt.template import Template, find_habits
from akv.prompt.tool_text import spell_out_tool_use
from akv.prompt.vocabulary import Vocabulary


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    _find_opening: Callable[[], str] = field(repr=False, compare=False)
    _find_ends: Callable[[], list[int]] = field(repr=False, compare=False)

    @cached_property
    def opening(self) -> str:
        """The text of the generation prompt."""
        return self._find_opening()

    @cached_property
    def message_ends(self) -> list[int]:
        """The index just past each message's tokens; the generation prompt follows the last.

        Worked out on first use. Raises `PromptError` if the template gives no sure answer for this history.
        """
        return self._find_ends()


class Renderer:
    """A model's tokenizer and chat template. Safe to share between threads."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, date: datetime.date | None = None):
        templates = tokenizer.chat_template
        sources = list(templates.values()) if isinstance(templates, dict) else [templates]
        self.tokenizer = tokenizer
        self._date = date or datetime.date.today()
        self._habits = {source: find_habits(tokenizer, source) for source in sources}
        self.vocabulary = Vocabulary(tokenizer.backend_tokenizer, sources)
        self.stop_tokens: tuple[int, ...] = () if tokenizer.eos_token_id is None else (tokenizer.eos_token_id,)

    @classmethod
    def load(cls, model: str, date: datetime.date | None = None) -> Self:
        """`model` is a Hugging Face name or a folder. None of its code is run."""
        if model.startswith((".", "/", "~")) and not Path(model).is_dir():  # the hub would complain of a bad name
            raise PromptError(f"cannot load a tokenizer from {model}: there is no such folder")
        try:
            tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        except Exception as error:  # the hub, the file system and each parser raise their own kinds
            reason = str(error).strip().partition("\n")[0]
            raise PromptError(f"cannot load a tokenizer from {model}: {reason}") from error
        if not isinstance(tokenizer, PreTrainedTokenizerFast):
            raise PromptError(f"{model} has no tokenizer.json, which is needed to tell where each token lies")
        if not tokenizer.chat_template:
            raise PromptError(f"{model} has no chat template; use an instruction-tuned model")
        return cls(tokenizer, date)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        stable: bool = False,
    ) -> Prompt:
        """The prompt for the reply that follows `messages`, which are shaped as OpenAI's."""
        template, history = self._prepare(messages, tools, chat_template_kwargs or {})
        text = template.write(history, generation_prompt=True)
        encoding = self.vocabulary.encode(text)
        inserted = len(history) - len(messages)

        def find_ends() -> list[int]:
            text_ends = find_message_ends(template, history, text, self._habits[template.source].turn_end)
            token_starts = [start for start, _ in encoding.offsets]
            return [bisect_left(token_starts, end) for end in text_ends[inserted:]]

        def find_opening() -> str:
            return text[len(commonprefix([text, template.write(history, generation_prompt=False)])) :]

        return Prompt(encoding.ids, find_opening, find_ends)

    def count_reply(self, message: Mapping[str, Any]) -> int:
        """How many tokens the model would generate for this assistant message, the end of its turn included."""
        template, history = self._prepare([{"role": "user", "content": "Go on."}, message], None, {})
        before = template.write(history[:1], generation_prompt=True)
        after = template.write(history, generation_prompt=False)
        start = next((offset for offset, letter in enumerate(before) if after[offset : offset + 1] != letter), None)
        reply = after[len(before) if start is None else start :]
        # White space after the end of the turn is the template's, not the model's.
        return max(1, len(self.vocabulary.encode(reply.rstrip())))

    def _prepare(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any],
    ) -> tuple[Template, list[Message]]:
        try:
            history = [self._quote(message) for message in normalise_messages(messages)]
            schemas = self.vocabulary.quote(normalise_tools(tools))
            source = self.tokenizer.get_chat_template(tools=schemas or None)
            template = Template(self.tokenizer, source, schemas, self.vocabulary.quote(dict(variables)))
            return template, spell_out_tool_use(history, schemas, self._habits[source])
        except RecursionError:
            raise PromptError("The messages or tools are nested too deeply.", "messages") from None

    def _quote(self, message: Message) -> Message:
        own_words = ("content", "reasoning_content") if message["role"] == "assistant" else ()
        return {key: self.vocabulary.quote(value, reply=key in own_words) for key, value in message.items()}
