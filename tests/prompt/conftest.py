import pytest
from transformers import AutoTokenizer

from akv.prompt import Renderer


@pytest.fixture(scope="session")
def smollm_renderer(smollm):
    return Renderer.load(smollm)


@pytest.fixture(scope="session")
def smollm_tokenizer(smollm):
    return AutoTokenizer.from_pretrained(smollm)
