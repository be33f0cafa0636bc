"""The ledger's recurrent states and the routes to them, on a toy whose state has seen every token."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from akv.system.cache import History, Operation
from akv.system.cluster.planning import Route, check_recurrence, reply_plan
from akv.system.cluster.protocol import Probe, Segments
from akv.system.contract import UnsupportedError
from tests.support.replica import Literal, MissError, Replica
from tests.support.schedules import conversations, execute, spell

STATE_TOKENS = 5


def ask(replica, tokens, operations=(), max_tokens=1):
    """Returns the reply, once its first row has proved right and the route has foretold what was computed."""
    history, before = History(tokens, operations), replica.computed_tokens
    segments = Segments(history)
    probed = dict(enumerate(replica.ledger.report(Probe(tuple(segments))).segments))
    route = Route(history, segments, probed, is_hybrid=True)
    for plan in [*route.restorations("weights"), reply_plan(history, segments, "weights", max_tokens)]:
        drawn = list(replica.generate(plan, {}))
        replica.ledger.store.check()
    assert (drawn[0][1] == execute(Literal(is_hybrid=True), tokens, operations)).all()
    assert replica.computed_tokens - before <= route.usage.computed_tokens
    return [token for token, _ in drawn]


def cost(replica, *request):
    before = replica.computed_tokens
    ask(replica, *request)
    return replica.computed_tokens - before


def leaves_a_token(history):
    return all(len(history.view(number + 1).indices) for number in range(history.operation_count))


@settings(max_examples=50)
@given(conversations(), st.integers(0, 60))
def test_any_history_is_exact_in_a_store_that_fits_its_active_tokens_and_two_states(requests, spare_tokens):
    requests = [request for request in requests if leaves_a_token(History(*request))]
    assume(requests)
    peak = max(History(*request).peak_active_tokens for request in requests)
    replica = Replica(peak + 2 * STATE_TOKENS + spare_tokens, checkpoint_tokens=STATE_TOKENS)
    for request in requests * 2:
        ask(replica, *request, max_tokens=3)
    assert replica.ledger.store.pinned_tokens == 0


def test_a_turn_goes_on_from_the_reply_or_from_near_the_end_of_the_prompt_before():
    replica, prompt = Replica(checkpoint_tokens=STATE_TOKENS), list(range(100))
    reply = ask(replica, prompt, max_tokens=8)
    assert cost(replica, [*prompt, *reply, 1, 2], [Operation(108, ((5, 50),), reposition=True)]) == 1 + 2
    assert cost(replica, prompt) == 16
    assert cost(replica, [*prompt[:-2], 7, 7, 7]) == 16 + 1
    assert cost(replica, [*prompt[:50], 7]) == 51


def test_an_idle_conversation_keeps_its_states_while_a_busy_one_fills_the_store():
    replica, idle = Replica(140, checkpoint_tokens=STATE_TOKENS), list(range(30))
    idle += ask(replica, idle, max_tokens=3)
    tokens, operations = [200] * 10, []
    for _ in range(20):
        operations.append(Operation(len(tokens), ((5, len(tokens)),), reposition=True))
        tokens += [201] * 20
        tokens += ask(replica, tokens, operations, max_tokens=2)
    assert replica.ledger.store.evicted_tokens > 140
    assert cost(replica, [*idle, 1]) == 2


def test_a_plan_fails_without_the_state_before_it_though_its_entries_are_there():
    replica, (tokens, operations) = Replica(checkpoint_tokens=STATE_TOKENS), spell("A B C, drop B, D")
    ask(replica, tokens[:3])
    replica.ledger.store.forget(np.array([3]))
    history = History(tokens, operations)
    with pytest.raises(MissError, match="recurrent state before it"):
        list(replica.generate(reply_plan(history, Segments(history), "weights", 1), {}))
    assert cost(replica, tokens, operations) == 4


@settings(max_examples=50)
@given(conversations(most_requests=1, longest_message=3))
def test_a_history_is_refused_exactly_when_a_drop_leaves_no_token(requests):
    if leaves_a_token(history := History(*requests[0])):
        check_recurrence(history)
    else:
        with pytest.raises(UnsupportedError, match="no token active"):
            check_recurrence(history)


def test_the_connector_fails_a_plan_that_has_a_state_and_no_entry():
    with pytest.raises(MissError, match="would clear the recurrent state"):
        ask(Replica(checkpoint_tokens=STATE_TOKENS), *spell("A B, drop A B, C"))
