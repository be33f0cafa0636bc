"""What our server and the connector inside vLLM say to each other, in the fields of `/v1/completions`.

An entry of the cache is named by its segment's key and the segment's tokens up to it. A `Probe` asks which entries a
replica has, and is answered by a `Report`. A `SegmentPlan`, a *plan* for short, runs one segment against stored
entries, and stores the result.
"""

import base64
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from akv.system.cache.history import History, Span
from akv.system.cache.runs import Ints

VERSION = 2
FIELD = "akv"  # our key in `kv_transfer_params`
SALT_PREFIX = "akv-"  # the connector fails a request that has such a `cache_salt` and no plan
RECEIPT = (
    "akv:"  # starts the `stop_reason` of a plan that was carried out; the number of prompt tokens computed follows
)
SHORTEST_PROMPT = [0, 0]  # a prompt of one token stops vLLM's CPU backend on Qwen's hybrids
STATES_OF_A_PLAN = 2  # in a hybrid's store: the one that it starts from, and the one that it leaves

_LIMIT = 2**31


class ProtocolError(ValueError):
    """A message that is missing, malformed, or of another version."""


@dataclass(frozen=True, slots=True, eq=False)
class Segment:
    key: str  # a digest of the salt, and of all the tokens and operations before the segment
    tokens: Ints


class Load(NamedTuple):
    """Stored entries that a plan's own tokens see."""

    segment: int  # in the plan's list
    start: int  # this and `stop` count from the start of that segment
    stop: int
    position: int  # of the first, where the plan's own tokens stand at their places in the prompt; may be negative


@dataclass(frozen=True, slots=True, eq=False)
class SegmentPlan:
    """The prompt is the loads' tokens, then those of the last segment, which is the plan's own."""

    identity: str  # from the handshake: a replica that has another fails the plan
    segments: tuple[Segment, ...]
    loads: tuple[Load, ...]
    max_tokens: int
    new_tokens: int | None = None  # if no probe went before: it fails unless the store lacks just so many of its last

    @property
    def salt(self) -> str:
        return SALT_PREFIX + self.segments[-1].key

    @property
    def loaded_tokens(self) -> int:
        return sum(load.stop - load.start for load in self.loads)

    def prompt(self) -> Ints:
        parts = [self.segments[load.segment].tokens[load.start : load.stop] for load in self.loads]
        return np.concatenate([*parts, self.segments[-1].tokens])

    def block_names(self, block_tokens: int) -> list[bytes]:
        """For the whole blocks that the loads fill: equal in two plans only if all entries and positions so far are."""
        names, digest, place = [], hashlib.sha256(), 0
        for load in self.loads:
            segment = self.segments[load.segment]
            tokens = _pack(segment.tokens[: load.stop])
            before = hashlib.sha256(tokens[: 4 * load.start]).digest()
            digest = hashlib.sha256(digest.digest() + before + f"{load.position} {segment.key}".encode())
            done = load.start
            for stop in range(done + block_tokens - place % block_tokens, load.stop + 1, block_tokens):
                digest.update(tokens[4 * done : 4 * stop])
                names.append(digest.digest())
                done = stop
            digest.update(tokens[4 * done :])
            place += load.stop - load.start
        return names

    def gap_in_window(self, window: int) -> bool:
        """Whether vLLM, whose sliding window counts entries, would show some token an entry that is too far back."""
        first_query = self.loaded_tokens
        last_query = first_query + len(self.segments[-1].tokens) + self.max_tokens - 2
        place = 0
        for load in self.loads:
            nearest = first_query - (place + load.stop - load.start - 1)
            if load.position < place and nearest < window <= last_query - load.position:
                return True
            place += load.stop - load.start
        return False

    def body(self) -> dict[str, Any]:
        """Fields of the request. It asks for one token and the connector lifts that limit: see `served`."""
        plan = {
            "identity": self.identity,
            "segments": _write_segments(self.segments),
            "loads": [list(load) for load in self.loads],
            "max_tokens": self.max_tokens,
            "new_tokens": self.new_tokens,
        }
        return {"prompt": self.prompt().tolist(), "cache_salt": self.salt, "max_tokens": 1} | _wrap("plan", plan)


@dataclass(frozen=True, slots=True, eq=False)
class Probe:
    """With no segments it is the handshake alone. It must not be streamed."""

    segments: tuple[Segment, ...] = ()

    def body(self) -> dict[str, Any]:
        return {"prompt": SHORTEST_PROMPT, "max_tokens": 1} | _wrap(
            "probe", {"segments": _write_segments(self.segments)}
        )


@dataclass(frozen=True, slots=True)
class Handshake:
    refusal: str | None  # why this replica cannot be exact; it then fails every plan
    replica: str  # new each time an engine starts
    config: str  # `config_digest` of the model's config.json
    identity: str  # of that, its overrides, the dtype, the quantization and a sample of the weights
    model: str
    dtype: str
    failure_policy: str
    window_tokens: int  # vLLM's `max_model_len`
    cache_tokens: int  # vLLM's own cache
    store_tokens: int
    token_bytes: int  # in the store, over all tensor-parallel ranks
    sliding_windows: tuple[int, ...]
    tensor_parallel_size: int
    data_parallel_size: int  # each rank has a store of its own; vLLM tells those of a dense model that it is 1
    akv_version: str
    vllm_version: str
    checkpoint_tokens: int = 0  # the room in the store of one state of a hybrid's recurrent layers
    has_sinks: bool = False  # scores in attention that belong to no key

    @property
    def room_tokens(self) -> int:
        """The most entries that a plan can have in the store."""
        return self.store_tokens - STATES_OF_A_PLAN * self.checkpoint_tokens

    @property
    def store_size(self) -> str:
        gibibytes, windows = self.store_tokens * self.token_bytes / 2**30, self.store_tokens / self.window_tokens
        return f"{self.store_tokens:,} tokens ({windows:.1f} windows, {gibibytes:.1f} GiB)"


@dataclass(frozen=True, slots=True)
class StoreStats:
    resident_tokens: int
    active_tokens: int  # pinned or held
    evicted_tokens: int  # this and the rest only grow
    loaded_tokens: int
    saved_tokens: int
    failed_plans: int


@dataclass(frozen=True, slots=True)
class Presence:
    """What a store has of one segment. Offsets count from the segment's start."""

    resident: tuple[Span, ...]
    known_tokens: int  # this many were stored at some time; those of them that are not resident were evicted
    forks: bool  # some history went on from there, with tokens or with an operation
    checkpoints: tuple[int, ...] = ()  # a hybrid's state is resident after so many tokens


@dataclass(frozen=True, slots=True)
class Report:
    handshake: Handshake
    stats: StoreStats
    segments: tuple[Presence, ...]  # one for each of the probe's

    def params(self) -> dict[str, Any]:
        # `asdict` is too slow for a long history's segments, in the loop of vLLM's scheduler.
        segments = [[s.resident, s.known_tokens, s.forks, s.checkpoints] for s in self.segments]
        report = {"handshake": asdict(self.handshake), "stats": asdict(self.stats), "segments": segments}
        return {FIELD: {"version": VERSION, "report": report}}


class Segments:
    """A history's. Keys are worked out only as they are asked for, since a warm turn needs few of them."""

    def __init__(self, history: History, salt: str = "") -> None:
        self._history, self._salt = history, salt
        self._places = np.append(0, history.trail.segment_places())
        self._keys: dict[int, str] = {}

    def __iter__(self) -> Iterator[Segment]:
        return iter(self.pick(range(len(self._places))))

    def pick(self, numbers: Sequence[int]) -> list[Segment]:
        history, new = self._history, sorted(set(numbers) - self._keys.keys())
        self._keys.update(zip(new, history.trail.digests(self._salt, self._places[new].tolist()), strict=True))
        starts, stops = history.segment_starts, history.segment_stops
        return [Segment(self._keys[number], history.tokens[starts[number] : stops[number]]) for number in numbers]


def plan_for(
    history: History, segments: Segments, segment: int, identity: str, max_tokens: int, stop: int | None = None
) -> SegmentPlan:
    """Runs a segment, to its end or to the index `stop`. It must have a token."""
    view, start = history.view(segment), history.segment_starts[segment]
    stop = history.segment_stops[segment] if stop is None else stop
    numbers, positions = history.piece_segments[history.pieces_of(view.indices)], history.positions_of(view.indices)
    positions += view.shifts - (history.positions_of(np.array([start])) - len(view.indices))
    begins = np.ones(len(numbers), dtype=bool)
    begins[1:] = (np.diff(view.indices) != 1) | (np.diff(positions) != 1) | (np.diff(numbers) != 0)
    firsts = np.flatnonzero(begins)

    # The store lets go of the turn before when it meets that turn's prompt, even if nothing is left of it.
    listed = sorted({*numbers[firsts].tolist(), *range(max(segment - 2, 0), segment)})
    places = {number: place for place, number in enumerate(listed)}
    loads = []
    for first, length in zip(firsts.tolist(), np.diff(firsts, append=len(numbers)).tolist(), strict=True):
        offset = int(view.indices[first]) - history.segment_starts[numbers[first]]
        loads.append(Load(places[numbers[first]], offset, offset + length, int(positions[first])))
    *earlier, own = segments.pick([*listed, segment])
    return SegmentPlan(identity, (*earlier, Segment(own.key, history.tokens[start:stop])), tuple(loads), max_tokens)


def served(choice: Mapping[str, Any]) -> bool:
    """Whether a choice that has tokens, streamed or not, comes from a connector that carried out the plan.

    A vLLM without one answers the trimmed text, but stops at the first token and gives no receipt.
    """
    return choice.get("finish_reason") is None or str(choice.get("stop_reason")).startswith(RECEIPT)


def config_digest(config: Mapping[str, Any]) -> str:
    """Of a config.json as it is on disk, less what depends on where and how it was saved."""
    incidental = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"}
    return _digest(json.dumps({key: config[key] for key in config.keys() - incidental}, sort_keys=True).encode())


def read_report(response: Mapping[str, Any]) -> Report:
    """From the whole answer to a probe."""
    kind, report = _unwrap(response.get("kv_transfer_params"))
    if kind == "error":
        raise ProtocolError(f"the connector could not read the probe: {report}")
    try:
        handshake = report["handshake"] | {"sliding_windows": tuple(report["handshake"]["sliding_windows"])}
        segments = tuple(
            Presence(tuple(map(tuple, resident)), known_tokens, forks, tuple(checkpoints))
            for resident, known_tokens, forks, checkpoints in report["segments"]
        )
        return Report(Handshake(**handshake), StoreStats(**report["stats"]), segments)
    except (KeyError, TypeError, ValueError) as error:
        raise ProtocolError(f"the connector's report is malformed: {error!r}") from error


def error_params(reason: str) -> dict[str, Any]:
    """The answer to a probe that could not be read."""
    return {FIELD: {"version": VERSION, "error": reason}}


def read_request(params: Any) -> SegmentPlan | Probe:
    """From a request's `kv_transfer_params`."""
    kind, message = _unwrap(params)
    if kind == "probe":
        return Probe(_read_segments(*_fields(message, "segments")))
    if kind != "plan":
        raise ProtocolError("expected a plan or a probe")
    names = "identity", "segments", "loads", "max_tokens", "new_tokens"
    identity, listed, loads, max_tokens, new_tokens = _fields(message, *names)
    segments = _read_segments(listed)
    if not segments or not len(segments[-1].tokens):
        raise ProtocolError("a plan needs a token of its own")
    if not isinstance(identity, str) or not _is_integer(max_tokens) or max_tokens < 1:
        raise ProtocolError("a plan needs an identity and a positive max_tokens")
    if new_tokens is not None and not _is_integer(new_tokens):
        raise ProtocolError("new_tokens must be an integer or null")
    return SegmentPlan(identity, segments, _read_loads(loads, segments), max_tokens, new_tokens)


def _read_loads(rows: Any, segments: Sequence[Segment]) -> tuple[Load, ...]:
    if not isinstance(rows, list) or not all(isinstance(row, list) and len(row) == 4 for row in rows):
        raise ProtocolError("loads must be lists of four integers")
    loads = tuple(Load(*row) for row in rows)
    previous_end, next_position, place = (0, 0), -_LIMIT, 0
    for load in loads:
        if not all(map(_is_integer, load)):
            raise ProtocolError("loads must be lists of four integers")
        if not (0 <= load.segment < len(segments) - 1 and 0 <= load.start < load.stop):
            raise ProtocolError(f"{load} is empty, or not in an earlier segment")
        if load.stop > len(segments[load.segment].tokens):
            raise ProtocolError(f"{load} passes the end of its segment")
        if (load.segment, load.start) < previous_end or not next_position <= load.position <= place:
            raise ProtocolError(f"{load} is out of order")
        previous_end, next_position = (load.segment, load.stop), load.position + load.stop - load.start
        place += load.stop - load.start
    return loads


def _read_segments(rows: Any) -> tuple[Segment, ...]:
    try:
        segments = tuple(
            Segment(key, np.frombuffer(base64.b64decode(text, validate=True), dtype="<u4").astype(np.int64))
            for key, text in rows
        )
    except (TypeError, ValueError) as error:
        raise ProtocolError("segments must be pairs of a key and tokens in base64") from error
    if not all(isinstance(segment.key, str) and len(segment.key) == 32 for segment in segments):
        raise ProtocolError("a segment's key must have 32 characters")
    if len({segment.key for segment in segments}) < len(segments):
        raise ProtocolError("a segment is listed twice")
    return segments


def _write_segments(segments: Sequence[Segment]) -> list[list[str]]:
    return [[segment.key, base64.b64encode(_pack(segment.tokens)).decode()] for segment in segments]


def _wrap(kind: str, message: dict[str, Any]) -> dict[str, Any]:
    return {"kv_transfer_params": {FIELD: {"version": VERSION, kind: message}}}


def _unwrap(params: Any) -> tuple[str, Any]:
    envelope = params.get(FIELD) if isinstance(params, dict) else None
    if not isinstance(envelope, dict):
        raise ProtocolError(
            f"kv_transfer_params has no `{FIELD}` object: the connector is missing, or a router lost it"
        )
    if envelope.get("version") != VERSION:
        raise ProtocolError(f"the other side speaks version {envelope.get('version')!r:.20}, and this one {VERSION}")
    if len(envelope) != 2:
        raise ProtocolError("expected a version and one message")
    (kind,) = envelope.keys() - {"version"}
    return kind, envelope[kind]


def _fields(message: Any, *names: str) -> list[Any]:
    if not isinstance(message, dict) or message.keys() != set(names):
        raise ProtocolError(f"expected exactly the fields {', '.join(names)}")
    return [message[name] for name in names]


def _is_integer(value: Any) -> bool:
    return type(value) is int and -_LIMIT < value < _LIMIT


def _pack(tokens: Ints) -> bytes:
    return tokens.astype("<u4").tobytes()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
