"""Anthropic's Messages dialect."""

from akv.system.api.messages.request import Body, CountBody
from akv.system.api.messages.response import Writer, count_body, error_body

__all__ = ["Body", "CountBody", "Writer", "count_body", "error_body"]
