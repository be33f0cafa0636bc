"""Holds `tokenization`, at the path that programs written for akv-agent 0.2.0 import it from."""
