"""The half of the vLLM engine that runs inside vLLM. Only `hooks` imports vLLM, and only the worker's side torch."""
