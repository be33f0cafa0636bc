"""Ready-made parts for a `CachePolicy`."""

from akv.agent.policies._by_turn import TurnReposition, TurnSelection, TurnTrigger

__all__ = ["TurnReposition", "TurnSelection", "TurnTrigger"]
