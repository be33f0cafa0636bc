"""The half of the vLLM engine that runs inside vLLM.

Only the hooks and their messages import vLLM. `settings` and `ledger` need no torch either.
"""
