"""The client: decide what to drop and when to reposition, and say so in a chat request. Standard library only."""

from akv.agent._context import PolicyContext
from akv.agent._history import CacheAction, CacheOperation, CacheOperationHistory
from akv.agent._json import JsonDict
from akv.agent._policy import CachePolicy, DropTrigger, MessageSelector, RepositionRule
from akv.agent._replies import GeneratedMessage, GenerationResult, ToolCall

__all__ = [
    "CacheAction",
    "CacheOperation",
    "CacheOperationHistory",
    "CachePolicy",
    "DropTrigger",
    "GeneratedMessage",
    "GenerationResult",
    "JsonDict",
    "MessageSelector",
    "PolicyContext",
    "RepositionRule",
    "ToolCall",
]
