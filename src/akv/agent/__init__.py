"""The client: decide what to drop and when to reposition, and say so in a chat request. Standard library only."""

from akv.agent._context import PolicyContext
from akv.agent._history import CacheAction, CacheOperation, CacheOperationHistory
from akv.agent._json import JsonDict
from akv.agent._policy import CachePolicy, DropTrigger, MessageSelector, RepositionRule
from akv.agent._replies import GeneratedMessage, GenerationResult, ToolCall
from akv.agent.language import Policy, PolicyError, load_policy, parse_policy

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
    "Policy",
    "PolicyContext",
    "PolicyError",
    "RepositionRule",
    "ToolCall",
    "load_policy",
    "parse_policy",
]
