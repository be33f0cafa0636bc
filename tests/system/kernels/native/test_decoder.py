from copy import deepcopy
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import torch

from akv.system.kernels import AttentionShape, Layout, NativeAttention, NativeDecoder
from akv.system.kernels.layout import Carry
from akv.system.model.inspect import architecture
from tests.support.families import FAMILIES, MULTIPLIERS, RECURRENT, SECTIONS, YARN
from tests.support.tiny import tiny_model

OTHERS = {
    "granite 3": {"model_type": "granite", "attention_bias": True, **MULTIPLIERS},
    "granite 4 with no positions": FAMILIES["granite 4"] | {"position_embedding_type": None},
    "llama, which ignores them": {"model_type": "llama", "residual_multiplier": 0.9, "logits_scaling": 1.1},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 5, "num_experts_per_tok": 3},
    "qwen2 moe": FAMILIES["qwen2 moe"],
    "qwen3 moe with a dense layer": FAMILIES["qwen3 moe"] | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen3-next": FAMILIES["qwen3-next"],
    "qwen3.5 moe": FAMILIES["qwen3.5 moe"]
    | {
        "rope_parameters": SECTIONS | YARN,
        "attention_bias": True,
        "layer_types": RECURRENT["layer_types"][::-1],
        "linear_key_head_dim": 20,
        "linear_value_head_dim": 72,
    },
}
STATE_SLOTS = 400
TOKENS = np.random.default_rng(0).integers(259, size=200)


def shape_of(model):
    frequencies = model.model.rotary_emb.inv_freq.double().numpy()
    return AttentionShape(2, 4, 2, 16, frequencies, getattr(model.config, "sliding_window", None))


@pytest.mark.parametrize(
    ("model_type", "settings"), [("llama", {}), ("qwen2", {}), ("qwen3", {}), ("mistral", {"sliding_window": 9})]
)
def test_a_step_is_as_close_to_float32_as_transformers_own_in_that_dtype(library, model_type, settings):
    rows, wanted = np.arange(40), np.array([0, 7, 38, 39])
    tokens = np.random.default_rng(0).integers(259, size=len(rows))
    model = tiny_model(model_type, **settings)
    shape = shape_of(model)
    with torch.no_grad():
        theirs = model.to(library.dtype)(torch.tensor(tokens)[None]).logits[0, wanted].float()
        exact = tiny_model(model_type, **settings)
        exact.load_state_dict(model.state_dict())
        expected = exact(torch.tensor(tokens)[None]).logits[0, wanted]

    decoder = NativeDecoder(library, model, NativeAttention(library, shape, len(rows)))
    ours = decoder(tokens, rows, Layout(rows, np.array([(40, 1)]), np.array([(0, 40, 0)]), rows), wanted)
    assert (torch.from_numpy(ours) - expected).std() <= max(1e-5, (theirs - expected).std())


def test_an_int8_step_equals_transformers_on_the_rounded_weights(int8_library):
    rows = np.arange(40)
    tokens = np.random.default_rng(0).integers(259, size=len(rows))
    model, rounded = (tiny_model("qwen2").to(int8_library.dtype) for _ in range(2))
    shape = shape_of(model)
    with torch.no_grad():
        unrounded = rounded.float()(torch.tensor(tokens)[None]).logits[0]
        for linear in [module for module in rounded.modules() if isinstance(module, torch.nn.Linear)]:
            for group in linear.weight.split(64, dim=1):
                step = group.abs().amax(dim=1, keepdim=True) / 127
                group.copy_((group * (1 / step)).round() * step)
        expected = rounded(torch.tensor(tokens)[None]).logits[0]

    decoder = NativeDecoder(int8_library, model, NativeAttention(int8_library, shape, len(rows)))
    ours = decoder(tokens, rows, Layout(rows, np.array([(40, 1)]), np.array([(0, 40, 0)])), rows)
    share = 0.05 if int8_library.dtype == torch.float32 else 0.5  # a bfloat16 cache adds an error of its own
    assert (torch.from_numpy(ours) - expected).std() < share * (unrounded - expected).std()


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize("is_int8", [False, True])
def test_a_row_has_the_same_bits_alone_and_in_a_draft_beside_a_prompt(library, int8_library, window, is_int8):
    library, model = int8_library if is_int8 else library, tiny_model("mistral", sliding_window=window)
    decoder = NativeDecoder(library, model.to(library.dtype), NativeAttention(library, shape_of(model), 500))
    tokens = np.random.default_rng(0).integers(259, size=500)

    def step(*spans):
        """The first hundred keys have moved. A span that starts at 400 is another sequence."""
        rows = np.concatenate([np.arange(*span) for span in spans])
        views = [[(400, b - 400, 0)] if a == 400 else [(0, 100, -3), (100, b - 100, 0)] for a, b in spans]
        segments = np.array([(b - a, len(view)) for (a, b), view in zip(spans, views, strict=True)])
        return decoder(tokens[rows], rows, Layout(rows, segments, np.concatenate(views), rows), np.arange(len(rows)))

    step((0, 314))  # so the rows cross the end of a tile of keys, and of a thread's part
    alone = np.concatenate([step((row, row + 1)) for row in range(314, 326)])
    for count in (2, 3, 5, 12):
        np.testing.assert_array_equal(step((314, 314 + count)), alone[:count])
    np.testing.assert_array_equal(step((400, 440), (314, 322))[40:], alone[:8])


@cache
def other_model(name):
    """With weights that bfloat16 holds exactly, and states that fade slowly."""
    model = tiny_model(**OTHERS[name]).requires_grad_(False)
    for path, parameter in model.named_parameters():
        parameter.copy_((parameter - 5 * path.endswith("A_log")).bfloat16())
    return model, architecture.shape_of(model, 2048)


@cache
def transformers_logits(name, dtype):
    return deepcopy(other_model(name)[0]).to(dtype)(torch.tensor(TOKENS[None, :60]), use_cache=False).logits[0].float()


def stepper(library, name):
    """Runs spans of (start, stop, the state before, the state after). One from 100 on is of another sequence."""
    model, shape = other_model(name)
    attention = NativeAttention(library, shape.kinds[0], 200 + 4 * STATE_SLOTS)
    decoder = NativeDecoder(library, deepcopy(model).to(library.dtype), attention, shape.layers[0].order)
    runs = np.random.default_rng(0).permutation(np.arange(200, 200 + 4 * STATE_SLOTS).reshape(-1, 5))
    states = {None: np.arange(0), **dict(enumerate(runs.reshape(4, -1)))}

    def step(*spans):
        rows = np.concatenate([np.arange(start, stop) for start, stop, _, _ in spans])
        segments = np.array([(stop - start, 1) for start, stop, _, _ in spans])
        extents = np.array([(start // 100 * 100, stop % 100, 0) for start, stop, _, _ in spans])
        carries = [Carry(stop - start, states[before], states[after]) for start, stop, before, after in spans]
        return decoder(TOKENS[rows], rows, Layout(rows, segments, extents, rows, carries), np.arange(len(rows)))

    return step


@pytest.mark.parametrize("name", OTHERS)
def test_multipliers_experts_and_recurrent_layers_give_transformers_answer_in_any_steps(library, name):
    step, stops = stepper(library, name), pairwise([0, 2, 30, 31, 32, 60])
    ours = torch.tensor(np.vstack([step((a, b, n % 2 if n else None, 1 - n % 2)) for n, (a, b) in enumerate(stops)]))
    expected, theirs = (transformers_logits(name, dtype) for dtype in (torch.float32, torch.bfloat16))
    errors, their_errors = ((each - expected).norm(dim=1) / expected.norm(dim=1) for each in (ours, theirs))
    if library.dtype == torch.float32:
        assert errors.max() < 1e-4
    else:  # a row may go to another expert
        assert errors.median() < their_errors.median()


@pytest.mark.parametrize("is_int8", [False, True])
def test_with_experts_and_recurrent_layers_a_row_has_the_same_bits_in_a_draft(library, int8_library, is_int8):
    step = stepper(int8_library if is_int8 else library, "qwen3.5 moe")
    step((0, 20, None, 0))
    alone = np.concatenate([step((row, row + 1, 1 + row % 2 if row > 20 else 0, 2 - row % 2)) for row in range(20, 32)])
    for count in (2, 5, 12):
        np.testing.assert_array_equal(step((20, 20 + count, 0, 1)), alone[:count])
    np.testing.assert_array_equal(step((100, 140, None, 3), (20, 27, 0, 1))[40:], alone[:7])
    np.testing.assert_array_equal(step((27, 32, 1, 2)), alone[7:])
