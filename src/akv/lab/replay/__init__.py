"""Replays recorded runs, so that every policy and server gets the same work. Its interface is `akv replay`."""

__all__: list[str] = []
