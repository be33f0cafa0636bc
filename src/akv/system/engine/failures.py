from collections.abc import Iterator
from contextlib import contextmanager

from akv.system.request import ModelError


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Transformers and the models' own code fail in too many ways to list; the user gets one line of each."""
    try:
        yield
    except Exception as error:
        raise ModelError(f"{what}: {(str(error).strip() or repr(error)).splitlines()[0]}") from error
