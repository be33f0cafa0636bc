import os

import pytest

from tests.support import real_vllm


@pytest.fixture(scope="session")
def vllm_python():
    assert real_vllm.PYTHON.exists(), "run `make vllm-setup` first"
    return real_vllm.PYTHON


@pytest.fixture(scope="session")
def vllm_environment():
    return os.environ | real_vllm.ENVIRONMENT


@pytest.fixture(scope="session")
def start_vllm(vllm_python, tmp_path_factory):
    """`with start_vllm(model, *flags) as vllm`."""
    return lambda *words, **options: real_vllm.started(*words, log=tmp_path_factory.mktemp("vllm") / "log", **options)


@pytest.fixture(scope="session")
def start_router(vllm_python):
    """`with start_router(*flags) as url`."""
    return real_vllm.routing
