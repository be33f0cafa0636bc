import numpy as np
import pytest
import torch

from akv.system.engine.architecture import shape_of
from akv.system.kernels import Layout, NativeAttention, NativeDecoder
from tests.tiny import tiny_model


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_a_step_is_as_close_to_float32_as_transformers_own_in_that_dtype(library, model_type):
    rows, wanted = np.arange(40), np.array([0, 7, 38, 39])
    tokens = np.random.default_rng(0).integers(259, size=len(rows))
    model = tiny_model(model_type)
    shape = shape_of(model, 2048)
    with torch.no_grad():
        theirs = model.to(library.dtype)(torch.tensor(tokens)[None]).logits[0, wanted].float()
        exact = tiny_model(model_type)
        exact.load_state_dict(model.state_dict())
        expected = exact(torch.tensor(tokens)[None]).logits[0, wanted]

    decoder = NativeDecoder(library, model, NativeAttention(library, shape, len(rows)))
    ours = decoder(tokens, rows, Layout(rows, np.array([(40, 1)]), np.array([(0, 40, 0)])), wanted)
    assert (torch.from_numpy(ours) - expected).std() <= max(1e-5, (theirs - expected).std())
