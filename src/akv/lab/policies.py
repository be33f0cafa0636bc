"""The policies that the lab compares: the policy language, and its rivals, which edit the text."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import asdict, dataclass, fields, replace
from typing import Self

from akv.agent import CachePolicy, JsonDict, PolicyError, language, load_policy
from akv.agent.language._settings import OPTIONS, hint, read_count, shown
from akv.agent.language._strings import split_options, split_string
from akv.agent.policies.utils.tokenization import ModelTokenCounter
from akv.lab.errors import LabError
from akv.lab.traces import Run

PAPER_SUMMARY_AT_TOKENS, _PAPER_KEEP_TOKENS = 48_000, 20_000
_LONGEST_SUMMARY_TOKENS = 32_000


@dataclass(frozen=True, slots=True)
class Summarising:
    tokens: int  # a longer prompt is summarised first
    keep_tokens: int  # of the latest turns, which stay as they are
    summary_tokens: int

    @classmethod
    def at(cls, tokens: int) -> Self:
        """Below the paper's lower threshold, the other sizes shrink with it."""
        share = min(tokens / PAPER_SUMMARY_AT_TOKENS, 1)
        return cls(tokens, max(1, round(_PAPER_KEEP_TOKENS * share)), max(1, round(1000 * share)))

    def __str__(self) -> str:
        defaults = asdict(self.at(self.tokens))
        changed = [f",{option}={value}" for option, value in asdict(self).items() if value != defaults[option]]
        return f"summarise:tokens={self.tokens}{''.join(changed)}"


@dataclass(frozen=True, slots=True)
class Policy:
    name: str
    decisions: CachePolicy | language.Policy
    edits_text: bool = False  # change the messages, and send no operations
    batch_turns: int = 1  # how many turns must have expired before the text is trimmed
    summarising: Summarising | None = None

    @property
    def drops_tool_results_only(self) -> bool:
        return self.name.startswith(("rolling", "trim")) and "results=user" not in self.name

    @property
    def is_rival(self) -> bool:
        """Whether any server with a prefix cache can run it."""
        return self.edits_text or self.name == "full"

    def for_run(self, run: Run) -> Self:
        """With `results=user`, if that is how the run's results came."""
        if not run.results_are_user_messages or isinstance(self.decisions, CachePolicy) or self.summarising:
            return self
        decisions = language.with_user_results(self.decisions, run.request_marker)
        name = _trim_name(decisions, self.batch_turns) if self.edits_text else str(decisions)
        return replace(self, name=name, decisions=decisions)

    def for_model(self, tokenizer: str, window_tokens: int) -> Self:
        if isinstance(self.decisions, CachePolicy):
            return self
        try:
            decisions = language.completed(self.decisions, lambda: ModelTokenCounter(tokenizer), window_tokens)
        except PolicyError as error:
            raise LabError(str(error)) from error
        return replace(self, decisions=decisions)


def read_policy(spec: str) -> Policy:
    """The policy language, `trim` (the decisions of `rolling`, carried out in the text) and `summarise`."""
    word = re.split(r"\W", spec.strip())[0]
    is_file = spec.lower().endswith(".toml") or os.path.isfile(spec)
    rival = None if is_file else next(iter(difflib.get_close_matches(word.lower(), ["trim", "summarise"])), None)
    if rival and word not in (rival, "summarize"):
        raise LabError(f"unknown policy {word!r}: did you mean {rival}?")
    try:
        if rival:
            return _read_trim(spec) if rival == "trim" else _read_summarise(spec.strip().removeprefix(word).strip())
        decisions = load_policy(spec)
    except PolicyError as error:
        message = str(error).replace("rolling", "trim") if rival else str(error)
        if message.startswith("unknown policy"):
            message += ", and the rivals trim and summarise"
        raise LabError(message) from error
    return Policy(str(decisions), decisions)


def _read_trim(spec: str) -> Policy:
    _, options = split_string(spec.replace("trim", "rolling", 1))
    _check_known("trim", options, [*OPTIONS["rolling"], "batch", "tokenizer"])
    batch_turns = read_count("batch", options.pop("batch", 1))
    decisions = load_policy("rolling:" + ",".join(f"{key}={json.dumps(value)}" for key, value in options.items()))
    return Policy(_trim_name(decisions, batch_turns), decisions, True, batch_turns)


def _trim_name(decisions: language.Policy, batch_turns: int) -> str:
    return str(decisions).replace("rolling", "trim", 1) + (f",batch={batch_turns}" if batch_turns > 1 else "")


def _read_summarise(rest: str) -> Policy:
    # The messages of `budget` fit, as its first option is `tokens` too.
    try:
        options = split_options("budget", rest[1:]) if rest.startswith(":") else {}
    except PolicyError as error:
        raise PolicyError(str(error).replace("budget", "summarise")) from error
    _check_known("summarise", options, [field.name for field in fields(Summarising)])
    if "tokens" not in options:
        raise PolicyError("summarise needs the size of prompt at which to do so: write summarise:tokens=N")
    counts = {option: read_count(option, value) for option, value in options.items()}
    settings = replace(Summarising.at(counts["tokens"]), **counts)
    if settings.keep_tokens + settings.summary_tokens >= settings.tokens:
        sizes = f"keep_tokens={settings.keep_tokens} and summary_tokens={settings.summary_tokens}"
        raise PolicyError(f"{sizes} must together be less than tokens={settings.tokens}")
    if settings.summary_tokens > _LONGEST_SUMMARY_TOKENS:
        raise PolicyError(f"summary_tokens is at most {_LONGEST_SUMMARY_TOKENS}, not {settings.summary_tokens}")
    return Policy(str(settings), load_policy("full"), edits_text=True, summarising=settings)


def _check_known(name: str, options: Iterable[str], known: Sequence[str]) -> None:
    for option in options:
        if option not in known:
            nearest = hint(option, known)
            raise PolicyError(f"{name} has no option {shown(option)}{nearest} Its options are {', '.join(known)}")


def trimmed_ids(messages: Sequence[JsonDict], dropped: Set[int]) -> Iterator[tuple[int, bool]]:
    """Each message that stays, and whether it is blanked: a result whose call stays is, since a call needs one."""
    call_stays = False
    for message_id, message in enumerate(messages):
        if message["role"] == "assistant":
            call_stays = message_id not in dropped
        if message_id not in dropped:
            yield message_id, False
        elif call_stays and (message["role"] == "tool" or messages[message_id - 1]["role"] == "assistant"):
            yield message_id, True


def trim_text(messages: Sequence[JsonDict], dropped: Set[int]) -> list[JsonDict]:
    """The history without the dropped messages."""
    return [messages[n] | {"content": ""} if blank else messages[n] for n, blank in trimmed_ids(messages, dropped)]
