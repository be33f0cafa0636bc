import numpy as np
import pytest
import torch

from akv.system.contract import Operation, UnsupportedError
from tests.support.engines import collect, said, submit
from tests.support.families import SECTIONS, YARN
from tests.support.gguf_files import vocabulary
from tests.support.llama import TOLERANCE, error_of, request, started, tiny_gguf

TOKENS = [3 + index * 7 % 250 for index in range(150)]
OPERATIONS = (Operation(50, ((5, 25),)), Operation(90, ((30, 40), (60, 70)), True), Operation(130, ((0, 3), (80, 99))))
WIDE = {"head_dim": 64, "initializer_range": 0.08}  # llama.cpp mixes quantised keys only in heads of 64
# llama.cpp rounds what such weights multiply to 8 bits, which leaves up to 0.04 before any operation.
IN_4_BITS = {"is_quantised": True, "hidden_size": 64, "initializer_range": 0.06}


def turns(engine, model, tolerance):
    """The error over a conversation that gains one operation a turn, each of which must compute only what is new."""
    errors, done = [], 0
    for stop in (45, 60, 100, 150):
        asked = request(TOKENS[:stop], [each for each in OPERATIONS if each.index < stop])
        updates = collect(submit(engine, asked))
        assert updates[0].usage.computed_tokens == stop - done
        errors.append(error_of(model, asked, updates, tolerance))
        done = stop
    return max(errors)


@pytest.mark.parametrize(
    ("family", "settings", "flags", "tolerance"),
    [
        ("llama 3", {}, "-fa on -ctk f16 -ctv f16", 0.02),
        ("llama", WIDE, "-fa on -ctk q8_0 -ctv q8_0", 0.025),
        ("llama", {}, "-ctk bf16", 0.15),
        ("qwen2", {"hidden_size": 64}, "", TOLERANCE),
        ("qwen3 moe", {}, "", TOLERANCE),
        ("smollm3", {}, "", TOLERANCE),
        ("latent", {}, "", TOLERANCE),
        ("qwen3.5", {}, "-ctk f16 -ctv f16", TOLERANCE),
        ("qwen3.5 moe", {}, "", TOLERANCE),
        ("llama", IN_4_BITS | {"initializer_range": 0.1}, "", 0.075),
        ("qwen3.5", IN_4_BITS, "", 0.075),
        # Every expert is used, or that rounding would now and then choose another.
        *((family, IN_4_BITS | {"num_experts_per_tok": 4}, "", 0.075) for family in ("qwen3 moe", "qwen3.5 moe")),
        (
            "qwen3.5",
            WIDE | {"rope_parameters": SECTIONS | {"partial_rotary_factor": 1 / 8}},
            "-fa on -ctk q8_0 -ctv q8_0",
            0.015,
        ),
    ],
)
def test_a_model_is_exact_through_drops_gaps_and_repositions(tmp_path, family, settings, flags, tolerance):
    model, file = tiny_gguf(tmp_path, family, **settings)
    with started(file, *flags.split()) as engine:
        assert engine.traits.operations == "copied", engine.traits.description
        assert bool(engine.traits.checkpoint_tokens) == family.startswith("qwen3.5")
        assert turns(engine, model, tolerance) <= tolerance


@pytest.mark.parametrize(
    ("family", "settings", "tolerance"),
    [
        ("gemma 3", {}, TOLERANCE),
        ("gemma 4", {}, 0.05),  # llama.cpp is 0.034 from the reference on this one before any operation
        ("gpt-oss", {"rope_parameters": YARN}, TOLERANCE),  # llama.cpp's YaRN always truncates
    ],
)
def test_a_sliding_window_is_exact_and_a_drop_inside_it_is_refused(tmp_path, family, settings, tolerance):
    model, file = tiny_gguf(tmp_path, family, **settings)
    inside = [Operation(50, ((40, 46),), True)]
    with started(file) as engine:
        assert turns(engine, model, tolerance) <= tolerance
        with pytest.raises(UnsupportedError, match="sliding window"):
            submit(engine, request(TOKENS, inside))


def test_it_stays_exact_in_16_bits_after_two_hundred_repositions(tmp_path):
    model, file = tiny_gguf(tmp_path)
    tokens = np.random.default_rng(0).integers(3, 259, 431).tolist()
    asked = request(tokens, [Operation(230 + n, ((n + 10, n + 11),), True) for n in range(200)])
    with started(file, "-ctk", "f16", "-ctv", "f16") as engine:
        assert error_of(model, asked, collect(submit(engine, asked)), 0.02) <= 0.02


def test_a_rebuilt_view_reuses_only_what_lies_before_the_first_drop(tmp_path):
    model, file = tiny_gguf(tmp_path)
    with started(file) as engine:
        collect(submit(engine, request(TOKENS, [Operation(100, ((30, 60),), True)])))
        for saved in engine.launched.folder.saved:
            engine.launched.folder.forget(saved)
        rebuilt = request(TOKENS[:30] + TOKENS[60:] + [5])  # the very tokens that the slot has
        updates = collect(submit(engine, rebuilt))
    assert updates[0].usage.cached_tokens == 30
    assert error_of(model, rebuilt, updates) <= TOLERANCE


def test_a_hybrid_goes_back_to_its_own_checkpoints_and_never_to_another_conversations(tmp_path):
    model, file = tiny_gguf(tmp_path, "qwen3.5")
    long, other = TOKENS * 2, TOKENS[::-1] * 2

    def computed(tokens, operations=(), **options):
        asked = request(tokens, operations, **options)
        updates = collect(submit(engine, asked))
        assert error_of(model, asked, updates) <= TOLERANCE
        return updates[0].usage.computed_tokens

    with started(file) as engine:
        assert computed(long) == 300
        assert computed(long) <= 4
        assert computed([*long[:-2], 7, 7, 7]) <= 5
        computed(other[:200], salt="other")  # leaves a checkpoint at 196
        assert computed([*long[:-2], 7, 7, 7, 8]) == 1
        assert computed([*long[:280], 9]) == 281
        assert computed([*long[:280], 10, 11]) <= 6  # a state was saved where the two parted
        operations = [Operation(250, ((10, 20),), True)]
        computed([*other, 5], salt="other")
        computed(other, operations, salt="other")
        assert computed([*other[:270], 1], operations, salt="other") == 21


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_a_draft_model_changes_no_answer(tmp_path, family):
    model, file = tiny_gguf(tmp_path, family)
    with started(file, "-md", file, "--spec-type", "draft-simple", "--spec-draft-p-min", "0") as engine:
        assert engine.traits.operations == "copied", engine.traits.description
        for stop in (45, 100):
            operations = [each for each in OPERATIONS if each.index < stop]
            asked = request(TOKENS[:stop], operations, max_tokens=12)
            updates = collect(submit(engine, asked))
            assert error_of(model, asked, updates) <= TOLERANCE
            quick = request(TOKENS[:stop], operations, max_tokens=12, top_logprobs=None)
            assert said(collect(submit(engine, quick))) == said(updates)


def test_a_reply_that_ends_among_drafted_tokens_is_not_computed_again(tmp_path, monkeypatch):
    model, _ = tiny_gguf(tmp_path)
    reply = model.generate(torch.tensor([TOKENS]), do_sample=False, max_new_tokens=3)[0, len(TOKENS) :].tolist()
    monkeypatch.setattr(
        "tests.support.llama.vocabulary", lambda: vocabulary() | {"tokenizer.ggml.eos_token_id": reply[-1]}
    )
    _, file = tiny_gguf(tmp_path)
    drafting = "-md", file, "--spec-type", "draft-simple", "--spec-draft-p-min", "0"
    with started(file, *drafting, stop_tokens=reply[-1:]) as engine:
        first = request(TOKENS, max_tokens=20, ignore_eos=False, top_logprobs=None)
        assert said(collect(submit(engine, first))) == reply
        asked = request([*TOKENS, *reply, 5, 6])
        updates = collect(submit(engine, asked))
    assert updates[0].usage.computed_tokens <= 3
    assert error_of(model, asked, updates) <= TOLERANCE
