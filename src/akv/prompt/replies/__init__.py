"""Reads a reply as text, reasoning and tool calls, and holds it to a form when a request asks for one."""

from akv.prompt.replies.deltas import Call, Delta, Reasoning, Text
from akv.prompt.replies.grammar import Constraint
from akv.prompt.replies.guide import Guide
from akv.prompt.replies.parser import ReplyParser
from akv.prompt.replies.replies import Replies

__all__ = ["Call", "Constraint", "Delta", "Guide", "Reasoning", "Replies", "ReplyParser", "Text"]
