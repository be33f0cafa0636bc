"""The fields that AKV adds to a request, which are the same in every dialect."""

import re
from itertools import pairwise
from typing import Any

from pydantic import ConfigDict, Field, NonNegativeInt

from akv.system.api.body import Fields
from akv.system.api.errors import ApiError, unsupported
from akv.system.api.schedule import Schedule

_Drops = dict[str, list[NonNegativeInt] | None]
_DECIMAL = re.compile("[0-9]{1,100}")  # bounded because `int` is


class _Cache(Fields):
    model_config = ConfigDict(extra="forbid")

    drop: _Drops = Field(default_factory=dict)
    reposition: list[NonNegativeInt] = Field(default_factory=list)


class CacheFields(Fields):
    model_config = ConfigDict(extra="allow")

    drop_message: _Drops = Field(default_factory=dict)
    reposition: list[NonNegativeInt] = Field(default_factory=list)
    drop_rule: Any = None
    cache: _Cache = _Cache()
    cache_policy: str = ""
    cache_salt: str = ""

    def schedule(self, message_count: int) -> Schedule:
        self._check_spelling()
        if self.cache.drop or self.cache.reposition:
            drops = _drops(self.cache.drop, "cache.drop", message_count)
            return Schedule(drops, _repositions(self.cache.reposition, "cache.reposition", message_count))
        drops = _drops(self.drop_message, "drop_message", message_count)
        return Schedule(drops, _repositions(self.reposition, "reposition", message_count))

    def _check_spelling(self) -> None:
        given = {
            "drop_message": self.drop_message,
            "reposition": self.reposition,
            "drop_rule": self.drop_rule is not None,
            "cache": self.cache.drop or self.cache.reposition,
            "cache_policy": self.cache_policy,
        }
        present = [name for name, value in given.items() if value]
        if len(present) > 1 and present[-1] in ("cache", "cache_policy"):
            raise ApiError(f"{present[-1]} cannot be used together with {present[0]}.", present[-1])
        if self.drop_rule is not None:
            raise unsupported("drop_rule", "use drop_message instead")
        if self.cache_policy not in ("", "full"):
            raise unsupported("cache_policy", "send the operations in drop_message and reposition instead")
        # Unknown fields are ignored, but a misspelt operation would then look as if it had run.
        for name in self.model_extra or ():
            if name.startswith(("drop", "reposition")) and name != "drop_params":  # litellm's own
                raise ApiError(f"{name} is not a field: the operations are drop_message and reposition.", name)


def _drops(given: _Drops, field: str, message_count: int) -> dict[int, list[int]]:
    drops: dict[int, list[int]] = {}
    for key, dropped in given.items():
        if not _DECIMAL.fullmatch(key):
            raise ApiError(f"{field} has the key {key!r}, but keys are message indices such as '6'.", field)
        after = int(key)
        if dropped and max(dropped) > after:
            raise ApiError(f"{field} drops message {max(dropped)} after message {after}, before it has come.", field)
        if dropped and after < message_count:
            drops.setdefault(after, []).extend(dropped)
    return drops


def _repositions(given: list[int], field: str, message_count: int) -> frozenset[int]:
    if any(earlier >= later for earlier, later in pairwise(given)):
        raise ApiError(f"{field} must be strictly increasing.", field)
    if given and given[-1] >= message_count:
        raise ApiError(f"{field} names message {given[-1]}, but the last message is {message_count - 1}.", field)
    return frozenset(given)
