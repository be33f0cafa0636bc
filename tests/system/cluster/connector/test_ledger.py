"""The ledger and its store, against a toy in which an entry is the whole history behind it."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from akv.system.cache import History, Operation
from akv.system.cluster.connector.ledger import Ledger
from akv.system.cluster.protocol import Handshake, Probe, Segments, plan_for
from tests.support.schedules import conversations, execute, spell


class Literal:
    """The three operations on a list of (entry, position). An entry is a hash of its token and of all that it saw."""

    def __init__(self, active=(), position=0):
        self.active, self.position = list(active), position

    def append(self, tokens):
        for token in tokens:
            seen = tuple((entry, self.position - position) for entry, position in self.active)
            self.active.append((hash((token, seen)), self.position))
            self.position += 1
        return self.active[-1][0]


class Whole(Literal):
    def __init__(self):
        super().__init__()
        self.indices, self.length = [], 0

    def append(self, tokens):
        self.indices += range(self.length, self.length + len(tokens))
        self.length += len(tokens)
        return super().append(tokens)

    def drop(self, indices):
        self.active = [pair for pair, index in zip(self.active, self.indices, strict=True) if index not in indices]
        self.indices = [index for index in self.indices if index not in indices]

    def reposition(self):
        self.active = [(entry, position) for position, (entry, _) in enumerate(self.active)]
        self.position = len(self.active)


class Replica:
    """Does what vLLM and a worker would do with the ledger's copies."""

    def __init__(self, store_tokens, **handshake):
        blank = Handshake(**dict.fromkeys(Handshake.__slots__))
        self.ledger = Ledger(
            replace(
                blank,
                identity="m",
                store_tokens=store_tokens,
                **{"sliding_windows": (), "checkpoint_tokens": 0} | handshake,
            )
        )
        self.stored, self.plans = {}, {}

    def arrive(self, name, tokens, operations=(), salt="", segment=None, max_tokens=1):
        history = History(tokens, operations)
        segment = len(history.operations) if segment is None else segment
        plan = self.plans[name] = plan_for(history, Segments(history, salt), segment, "m", max_tokens)
        self.ledger.arrive(name, plan, plan.prompt().tolist(), plan.salt)
        self.ledger.store.check()

    def finish(self, name, reply=(), computed_tokens=None):
        """Returns the entry of the prompt's last token, or None if the plan did not run."""
        prompt, stored_tokens = self.plans.pop(name).prompt().tolist(), self.ledger.stored_tokens(name)
        if stored_tokens is None:
            return self.ledger.finish(name)
        load = self.ledger.load(name, stored_tokens)
        found = [self.stored[slot] for slot in load.slots]
        state = Literal([(entry, at + turn) for (entry, at), turn in zip(found, load.turns, strict=True)], len(found))
        answer = state.append(prompt[stored_tokens:])
        state.append(reply)
        if save := self.ledger.finish(name, [*prompt, *reply][:computed_tokens]):
            self.stored |= {slot: state.active[place] for place, slot in zip(save.places, save.slots, strict=True)}
        self.ledger.store.check()
        return answer

    def run(self, tokens, operations=(), reply=(), **options):
        self.arrive("run", tokens, operations, **options)
        return self.finish("run", reply)

    def resident(self, tokens, operations=(), salt=""):
        """The letters of the history's resident entries."""
        segments = list(Segments(History(tokens, operations), salt))
        found = self.ledger.report(Probe(tuple(segments))).segments
        parts = [s.tokens[a:b] for s, presence in zip(segments, found, strict=True) for a, b in presence.resident]
        return "".join(chr(token) for part in parts for token in part)


def letters(text):
    return list(text.encode())


@settings(max_examples=40)
@given(conversations(), st.integers(0, 30))
def test_any_history_is_restored_in_a_store_that_fits_its_largest_active_set(requests, spare_tokens):
    requests = [([*tokens, 7], operations) for tokens, operations in requests]
    histories = [History(*request) for request in requests]
    peak = max(
        len(history.view(number).indices) + stop - start
        for history in histories
        for number, (start, stop) in enumerate(zip(history.segment_starts, history.segment_stops, strict=True))
    )
    replica = Replica(peak + spare_tokens)
    for request, history in zip(requests, histories, strict=True):
        if (answer := replica.run(*request, reply=[5, 6])) is None:
            for number, (start, stop) in enumerate(zip(history.segment_starts, history.segment_stops, strict=True)):
                if start < stop:
                    answer = replica.run(*request, segment=number)
        assert answer == execute(Whole(), *request)


@settings(max_examples=40)
@given(conversations(longest_message=6), st.integers(5, 60), st.randoms(use_true_random=False))
def test_under_any_order_of_events_a_plan_is_right_or_fails_and_none_waits_for_ever(requests, store_tokens, rng):
    replica, expected, pending = Replica(store_tokens), {}, []
    for tokens, operations in requests * 2:
        history = History([*tokens, 7], operations)
        for number, (start, stop) in enumerate(zip(history.segment_starts, history.segment_stops, strict=True)):
            if start < stop:
                expected[len(pending)] = execute(Whole(), [*tokens, 7][:stop], history.operations[:number])
                pending.append((len(pending), [*tokens, 7], operations, "", number))
    while pending or replica.plans:
        ready = [
            n for n in replica.plans if n in replica.ledger.failures or replica.ledger.stored_tokens(n) is not None
        ]
        assert ready or not replica.plans
        if pending and (not replica.plans or rng.random() < 0.4):
            replica.arrive(*pending.pop(0))
        else:
            aborted = rng.random() < 0.2
            name = rng.choice(list(replica.plans) if aborted else ready)
            answer = replica.finish(name, [5] * rng.randrange(9), rng.randrange(30) if aborted else None)
            assert answer in (None, expected[name])
    assert replica.ledger.store.pinned_tokens == 0


def test_dropped_entries_go_before_older_active_ones():
    replica = Replica(9)
    replica.run(letters("xyz"))
    replica.run(*spell("A B C D"))
    replica.run(*spell("A B C D, drop B C, E"))
    replica.run(letters("pqr"))
    assert replica.resident(letters("xyz")) == "xyz"
    assert replica.resident(*spell("A B C D, drop B C, E")) == "ADE"
    assert replica.ledger.report(Probe()).stats.evicted_tokens == 2


def test_a_turn_that_drops_all_of_the_turn_before_still_replaces_its_hold():
    replica = Replica(20)
    replica.run(*spell("A B C"))
    replica.run(*spell("A B C, drop A B C, D"))
    assert replica.ledger.store.active_tokens == 1


def test_a_reply_that_came_back_spelled_differently_goes_first():
    replica = Replica(10)
    replica.run(letters("xyz"))
    replica.run(letters("AB"), reply=letters("cde"))
    replica.run(letters("ABcD"))
    replica.run(letters("pqr"))
    assert [replica.resident(letters(text)) for text in ("xyz", "ABcD", "ABcde")] == ["xyz", "ABcD", "ABc"]


def test_then_the_oldest_conversation_goes_from_its_end_and_a_shared_start_stays():
    replica = Replica(8)
    for text in ("SSab", "SScd", "SSef", "SSghi"):
        replica.run(letters(text))
    assert [replica.resident(letters(text)) for text in ("SSab", "SScd", "SSef")] == ["SS", "SSc", "SSef"]


def test_what_a_running_plan_loads_is_not_evicted():
    replica, history = Replica(7), spell("A B C, drop B, D")
    replica.run(*history, segment=0)
    replica.arrive("slow", *history)
    for text in ("pqrs", "tuvw"):
        replica.run(letters(text), reply=letters("long"))
    assert replica.resident(*history) == "AC"
    assert replica.finish("slow") == execute(Whole(), *history)
    assert replica.resident(*history) == "ACD"


def test_plans_wait_in_order_for_room_to_save_their_prompts():
    replica = Replica(8)
    for name in ("first", "second", "x"):
        replica.arrive(name, letters(name))
    assert [replica.ledger.stored_tokens(name) for name in replica.plans] == [0, None, None]
    replica.finish("first")
    assert [replica.ledger.stored_tokens(name) for name in replica.plans] == [0, 0]


def test_a_probe_tells_evicted_from_changed_from_new():
    replica = Replica(6)
    replica.run(letters("ABCD"))
    replica.run(letters("wxyz"))
    asked = tuple(Segments(History(letters(text))).pick([0])[0] for text in ("ABCD", "ABCx", "wxyz!", "wx"))
    found = [(p.resident, p.known_tokens, p.forks) for p in replica.ledger.report(Probe(asked)).segments]
    assert found == [(((0, 2),), 4, False), (((0, 2),), 3, True), (((0, 4),), 4, False), (((0, 2),), 2, True)]


def test_a_probe_tells_where_an_earlier_history_had_an_operation():
    replica = Replica(6)
    replica.run(*spell("A B"))
    probe = Probe(tuple(Segments(History(*spell("A B C")))))
    assert not replica.ledger.report(probe).segments[0].forks
    replica.run(*spell("A B, drop A, C"))
    assert replica.ledger.report(probe).segments[0].forks


def test_salts_share_nothing():
    replica = Replica(8)
    replica.run(letters("AB"), salt="one")
    assert [replica.resident(letters("AB"), salt=salt) for salt in ("one", "two")] == ["AB", ""]


def test_the_tree_forgets_old_conversations_but_not_the_way_to_a_live_one():
    replica, tokens = Replica(12), letters("ABCD")
    operations = [Operation(4, ((0, 3),))]
    replica.run(tokens)
    for number in range(100):
        assert replica.run([*tokens, 69], operations) is not None
        replica.run([200 + number] * 5)
    assert replica.resident([*tokens, 69], operations) == "DE"
    known = [replica.ledger.store.presence(*Segments(History([200 + n] * 5))).known_tokens for n in range(100)]
    assert 0 < sum(known) <= 4 * 12


def test_lost_entries_are_computed_again():
    replica = Replica(8)
    replica.run(letters("ABCD"))
    replica.ledger.store.forget(np.array([1]))
    assert replica.resident(letters("ABCD")) == "ACD"
    assert replica.run(letters("ABCD")) == Literal().append(letters("ABCD"))
    assert replica.resident(letters("ABCD")) == "ABCD"


def test_a_load_awaits_only_the_saves_of_what_it_reads():
    replica = Replica(8)
    replica.run(letters("AB"))
    replica.ledger.saved("run")
    replica.run(letters("ABC"))
    replica.arrive("next", letters("ABCD"))
    replica.arrive("other", letters("ABx"))
    assert [replica.ledger.awaits_save(name, 2) for name in ("next", "other")] == [True, False]
    replica.ledger.saved("run")
    assert not replica.ledger.awaits_save("next", 2)


def test_the_store_is_cleared_only_while_no_plan_runs():
    replica = Replica(8)
    replica.arrive("running", letters("AB"))
    assert not replica.ledger.clear()
    replica.finish("running")
    assert replica.ledger.clear()
    assert replica.resident(letters("AB")) == ""


@pytest.mark.parametrize(
    ("handshake", "spelling", "reason"),
    [
        ({}, "A B C, drop A, D", "2 of its entries are not in the store"),
        ({}, "A B C D E", "5 active tokens do not fit in a store of 4"),
        ({"refusal": "it uses ALiBi"}, "A", "it uses ALiBi"),
        ({"sliding_windows": (2,)}, "A B, drop B, C", "a gap lies inside a sliding window"),
    ],
)
def test_a_plan_that_cannot_be_exact_fails_with_the_reason(handshake, spelling, reason):
    replica = Replica(4, **handshake)
    replica.arrive("plan", *spell(spelling))
    assert reason in replica.ledger.failures["plan"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"identity": "other"}, "another model"), ({"salt": None}, "cache_salt"), ({"prompt": [65, 67]}, "prompt")],
)
def test_a_plan_must_match_the_replica_and_its_own_request(change, reason):
    ledger, history = Replica(4).ledger, History(letters("AB"))
    plan = plan_for(history, Segments(history), 0, change.get("identity", "m"), 1)
    ledger.arrive("plan", plan, change.get("prompt", letters("AB")), change.get("salt", plan.salt))
    assert reason in ledger.failures["plan"]
    assert ledger.stored_tokens("plan") is None
