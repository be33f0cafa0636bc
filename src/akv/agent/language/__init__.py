"""The policy language. Users get it from `akv.agent`; the rest is for this project's server and lab."""

from akv.agent.language._loading import load_policy, parse_policy
from akv.agent.language._policy import Policy, completed, own_layout, schedule, with_user_results
from akv.agent.language._settings import PolicyError

__all__ = [
    "Policy",
    "PolicyError",
    "completed",
    "load_policy",
    "own_layout",
    "parse_policy",
    "schedule",
    "with_user_results",
]
