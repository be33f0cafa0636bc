"""Measuring policies on real runs, over HTTP. Its interface is the `akv replay` and `akv demo` commands."""

__all__: list[str] = []
