"""Append, drop and reposition, done literally on a Transformers model: the standard that the engine is judged by.

It is slow and plain on purpose, and shares no code with the engine.
"""

from akv.reference.state import State

__all__ = ["State"]
