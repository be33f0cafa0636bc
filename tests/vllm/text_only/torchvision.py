"""Stands in for torchvision, which has no CPU build to go with vLLM's. Qwen3.5 imports it, only for images."""

import sys
from unittest.mock import MagicMock

for name in (
    "io",
    "ops",
    "ops.boxes",
    "transforms",
    "transforms.functional",
    "transforms.v2",
    "transforms.v2.functional",
):
    sys.modules[f"{__name__}.{name}"] = MagicMock()

__version__ = "0.28.0"
__path__ = []
transforms = sys.modules[f"{__name__}.transforms"]
