"""Talking to a chat completions server."""

from akv.agent.backends.chat import send_chat_request

__all__ = ["send_chat_request"]
