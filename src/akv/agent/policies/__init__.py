"""Ready-made parts for a `CachePolicy`, and the tools with which a model manages its own cache."""

from akv.agent.policies._by_model import CacheTool, ModelReposition, ModelSelection, ModelTrigger
from akv.agent.policies._by_tokens import TokenReposition, TokenSelection, TokenTrigger
from akv.agent.policies._by_turn import TurnReposition, TurnSelection, TurnTrigger
from akv.agent.policies._drop_tools import DropContextTool, DropWithNoteTool
from akv.agent.policies._labels import label_results
from akv.agent.policies._read_tool import ReadDroppedTool

__all__ = [
    "CacheTool",
    "DropContextTool",
    "DropWithNoteTool",
    "ModelReposition",
    "ModelSelection",
    "ModelTrigger",
    "ReadDroppedTool",
    "TokenReposition",
    "TokenSelection",
    "TokenTrigger",
    "TurnReposition",
    "TurnSelection",
    "TurnTrigger",
    "label_results",
]
