"""`akv demo`. Start reading at `story`."""

__all__: list[str] = []
