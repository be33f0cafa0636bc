"""The request as it is on the wire, and its translation."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from akv.system.api.body import Fields
from akv.system.api.cache_fields import CacheFields
from akv.system.api.chat import ChatRequest
from akv.system.api.errors import ApiError, unsupported
from akv.system.engine import Sampling

# Fields of OpenAI's and vLLM's that would change the answer, with the values at which they do not.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "tool_choice": ("auto", "none"),
    "function_call": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "add_generation_prompt": (True,),
    "skip_special_tokens": (True,),
    **dict.fromkeys(
        ("echo", "continue_final_message", "include_stop_str_in_output", "use_beam_search", "add_special_tokens"),
        (False,),
    ),
    **dict.fromkeys(("logit_bias", "allowed_token_ids", "bad_words", "stop_token_ids", "prompt_logprobs"), ()),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("functions", "audio", "web_search_options", "reasoning_effort", "previous_response_id"), ()),
    **dict.fromkeys(("chat_template", "documents", "truncate_prompt_tokens"), ()),
}


class _StreamOptions(Fields):
    include_usage: bool = False


class CompletionRequest(CacheFields):
    model: str = ""  # a server has one model, and answers with it whatever the name
    messages: list[dict[str, Any]]  # checked by `akv.prompt`, as are the tools
    tools: list[dict[str, Any]] = Field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: list[str] = Field(default_factory=list)
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    def to_chat(self) -> ChatRequest:
        self._refuse_unsupported()
        return ChatRequest(
            messages=self.messages,
            tools=self.tools,
            template_variables=self.chat_template_kwargs,
            schedule=self.schedule(len(self.messages)),
            sampling=self._sampling(),
            stop=self.stop,
            salt=self.cache_salt,
        )

    def _sampling(self) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return Sampling(
            temperature=self.temperature if self.top_p else 0.0,  # the smallest nucleus is the likeliest token
            top_p=self.top_p or 1.0,
            top_k=max(self.top_k, 0),
            seed=self.seed,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            ignore_eos=self.ignore_eos,
            top_logprobs=self.top_logprobs if self.logprobs else None,
        )

    def _refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in _NEUTRAL_VALUES and value not in _NEUTRAL_VALUES[name]:
                raise unsupported(name)
        if self.chat_template_kwargs.get("preserve_thinking_history") and any(map(_has_reasoning, self.messages)):
            raise unsupported("chat_template_kwargs.preserve_thinking_history")


def _has_reasoning(message: dict[str, Any]) -> bool:
    return message.get("role") == "assistant" and bool(
        message.get("reasoning_content") or message.get("reasoning") or "</think>" in str(message.get("content"))
    )
