"""The policy language. Users get it from `akv.agent`; the rest is for this project's server and lab."""

from akv.agent.language._policy import (
    Policy,
    build_policy,
    check_usable_on_client,
    completed,
    load_policy,
    options_of,
    own_layout,
    parse_policy,
    read_kinds,
    schedule,
    scheduled_fields,
    settings_of,
    steady_layout,
    with_user_results,
)
from akv.agent.language._walk import RESULT_IN_TEXT, SMOLAGENTS_REQUEST, MessageKind
from akv.agent.language.syntax import PolicyError

__all__ = [
    "RESULT_IN_TEXT",
    "SMOLAGENTS_REQUEST",
    "MessageKind",
    "Policy",
    "PolicyError",
    "build_policy",
    "check_usable_on_client",
    "completed",
    "load_policy",
    "options_of",
    "own_layout",
    "parse_policy",
    "read_kinds",
    "schedule",
    "scheduled_fields",
    "settings_of",
    "steady_layout",
    "with_user_results",
]
