import contextlib
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from akv.system.cache import History
from akv.system.cluster import protocol
from akv.system.cluster.protocol import Load, Probe, ProtocolError, Segments, plan_for, read_report, read_request
from tests.support.schedules import conversations, spell


def plan_of(tokens, operations, max_tokens=1):
    history = History(tokens, operations)
    return plan_for(history, Segments(history), history.operation_count, "m", max_tokens)


def params_of(message):
    return json.loads(json.dumps(message.body()["kv_transfer_params"]))


def test_a_gap_moves_the_survivors_back_and_a_reposition_closes_it():
    assert plan_of(*spell("A B C, drop B, D")).loads == (Load(0, 0, 1, -1), Load(0, 2, 3, 1))
    assert plan_of(*spell("A B C, drop B, reposition, D")).loads == (Load(0, 0, 1, 0), Load(0, 2, 3, 1))


def test_histories_with_the_same_text_and_other_entries_have_other_salts():
    spellings = ["A B C, drop A, D", "A B, drop A, C D", "B C D", "A B C, drop A, reposition, D", "Z B C, drop Z, D"]
    plans = [plan_of(*spell(spelling)) for spelling in spellings]
    assert {bytes(plan.prompt().tolist()) for plan in plans} == {b"BCD"}
    assert len({plan.salt for plan in plans}) == len(plans)


@settings(max_examples=40)
@given(conversations(most_requests=1))
def test_a_plan_survives_the_wire(requests):
    ((tokens, operations),) = requests
    plan = plan_of([*tokens, 200_000], operations, 9)
    assert read_request(params_of(plan)).body() == plan.body()


@settings(max_examples=60)
@given(conversations(longest_message=4), st.integers(1, 3))
def test_blocks_have_one_name_exactly_when_all_entries_and_positions_so_far_are_the_same(requests, block_tokens):
    pairs = set()
    for (tokens, operations), salt in itertools.product(requests, "ab"):
        history = History([*tokens, 7], operations)
        for number in range(history.operation_count + 1):
            plan = plan_for(history, Segments(history, salt), number, "m", 1)
            entries = [
                (segment.key, tuple(segment.tokens[: offset + 1]), load.position + offset - load.start)
                for load in plan.loads
                for segment in [plan.segments[load.segment]]
                for offset in range(load.start, load.stop)
            ]
            contents = [tuple(entries[:stop]) for stop in range(block_tokens, len(entries) + 1, block_tokens)]
            pairs.update(zip(plan.block_names(block_tokens), contents, strict=True))
    assert len(pairs) == len({name for name, _ in pairs}) == len({content for _, content in pairs})


@given(conversations(most_requests=1, longest_message=5), st.integers(1, 12), st.integers(1, 4))
def test_a_gap_is_in_a_window_exactly_when_counting_entries_shows_a_token_too_much(requests, window, max_tokens):
    ((tokens, operations),) = requests
    plan = plan_of([*tokens, 7], operations, max_tokens)
    positions = [load.position + step for load in plan.loads for step in range(load.stop - load.start)]
    queries = range(len(positions), len(plan.prompt()) + max_tokens - 1)
    differs = any((q - place < window) != (q - at < window) for q in queries for place, at in enumerate(positions))
    assert plan.gap_in_window(window) == differs


@pytest.mark.parametrize(
    "change",
    [
        {"loads": [[0, 0, 4, 0]]},
        {"loads": [[1, 0, 1, 0]]},
        {"loads": [[-1, 0, 1, 0]]},
        {"loads": [[0, 1, 1, 0]]},
        {"loads": [[0, 0, 2, -1], [0, 1, 3, 2]]},
        {"loads": [[0, 0, 1, 0], [0, 2, 3, 0]]},
        {"loads": [[0, 0, 1, 1]]},
        {"loads": [[0, 0, 1, -(2**40)]]},
        {"loads": [[0, False, 1, 0]]},
        {"segments": [["short", "AAAAAA=="]], "loads": []},
        {"segments": [["k" * 32, "AAAA"]], "loads": []},
        {"segments": [["k" * 32, ""]], "loads": []},
        {"segments": [["k" * 32, "AAAAAA=="]] * 2, "loads": []},
        {"max_tokens": 0},
        {"max_tokens": 1.0},
        {"extra": 1},
    ],
)
def test_a_malformed_plan_is_refused(change):
    params = params_of(plan_of(*spell("A B C, drop B, D")))
    params["akv"]["plan"] |= change
    with pytest.raises(ProtocolError):
        read_request(params)


JSON = st.recursive(
    st.none() | st.integers(-2, 4) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=8,
)


@given(st.sampled_from(["identity", "segments", "loads", "max_tokens"]), JSON)
def test_any_json_in_a_field_is_refused_or_gives_a_usable_plan(name, value):
    params = params_of(plan_of(*spell("A B C, drop B, D")))
    params["akv"]["plan"][name] = value
    with contextlib.suppress(ProtocolError):
        plan = read_request(params)
        assert len(plan.prompt()) > plan.loaded_tokens


def test_a_report_survives_the_wire():
    handshake = protocol.Handshake(**dict.fromkeys(protocol.Handshake.__slots__, 1) | {"sliding_windows": (6,)})
    report = protocol.Report(
        handshake, protocol.StoreStats(*range(6)), (protocol.Presence(((0, 2),), 3, True, (1, 2)),)
    )
    assert read_report(json.loads(json.dumps({"kv_transfer_params": report.params()}))) == report


def test_a_missing_connector_and_another_version_are_named():
    with pytest.raises(ProtocolError, match="connector is missing"):
        read_report({"kv_transfer_params": None})
    with pytest.raises(ProtocolError, match="version 99"):
        read_request({"akv": params_of(Probe())["akv"] | {"version": 99}})


def test_only_a_lifted_limit_or_a_receipt_shows_that_a_plan_was_served():
    assert protocol.served({"finish_reason": None, "stop_reason": None})
    assert protocol.served({"finish_reason": "length", "stop_reason": "akv:3"})
    assert not protocol.served({"finish_reason": "length", "stop_reason": None})
    assert not protocol.served({"finish_reason": "stop", "stop_reason": 2})
