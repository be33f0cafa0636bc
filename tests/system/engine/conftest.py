import pytest

from akv.system.engine import load_engine


@pytest.fixture
def engine(tiny_folder):
    return load_engine(str(tiny_folder), device="cpu", dtype="float32", cache_tokens=4096)
