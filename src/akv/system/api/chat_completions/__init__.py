"""OpenAI's Chat Completions dialect."""

from akv.system.api.chat_completions.response import error_body
from akv.system.api.chat_completions.route import answer

__all__ = ["answer", "error_body"]
