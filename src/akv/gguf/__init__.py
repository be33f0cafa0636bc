"""Finds a GGUF model by its name and reads its header, for the tokenizer and the engine alike. Needs no torch."""

from akv.gguf.header import Header, Tensor, read_header
from akv.gguf.locate import Source, find

__all__ = ["Header", "Source", "Tensor", "find", "read_header"]
