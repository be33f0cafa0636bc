"""Anthropic's Messages dialect."""

from akv.system.api.messages.request import Body
from akv.system.api.messages.response import Writer, count_body, error_body

__all__ = ["Body", "Writer", "count_body", "error_body"]
