"""OpenAI's Chat Completions dialect."""

from akv.system.api.chat_completions.request import Body
from akv.system.api.chat_completions.response import Writer

__all__ = ["Body", "Writer"]
