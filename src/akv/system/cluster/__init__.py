"""The other engine: stock vLLM. `launch` is the way in.

vLLM's own processes import `protocol` and `connector` from here, so this file imports nothing.
"""
