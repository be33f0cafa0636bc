"""Every data type and error of the client."""

from akv.agent._context import ChatMessageTokenLayout, ChatTokenCounter, PolicyContext, PolicyRequest
from akv.agent._history import CacheAction, CacheOperation, CacheOperationHistory
from akv.agent._json import JsonDict
from akv.agent._replies import GeneratedMessage, GenerationResult, ToolCall
from akv.agent.backends._errors import BackendError, ContextLengthError
from akv.agent.backends._trace import BackendTraceContext

__all__ = [
    "BackendError",
    "BackendTraceContext",
    "CacheAction",
    "CacheOperation",
    "CacheOperationHistory",
    "ChatMessageTokenLayout",
    "ChatTokenCounter",
    "ContextLengthError",
    "GeneratedMessage",
    "GenerationResult",
    "JsonDict",
    "PolicyContext",
    "PolicyRequest",
    "ToolCall",
]
