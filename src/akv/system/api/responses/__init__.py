"""OpenAI's Responses dialect, with nothing stored."""

from akv.system.api.responses.request import Body
from akv.system.api.responses.response import Writer

__all__ = ["Body", "Writer"]
