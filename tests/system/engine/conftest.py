import pytest

from akv.system.engine import load_engine


@pytest.fixture
def engine(tiny_folder):
    return load_engine(str(tiny_folder), dtype="float32", cache_tokens=4096)
