"""From a model's name or folder, as it is published, to its config and its weights."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from akv.system.engine.failures import explained
from akv.system.request import ModelError


def read_config(model: str) -> Any:
    with explained(f"cannot load {model}"):
        return AutoConfig.from_pretrained(model, trust_remote_code=False)


def load_weights(model: str, dtype: torch.dtype) -> Any:
    with explained(f"cannot load {model}"):
        loading: Any = AutoModelForCausalLM.from_pretrained(
            model, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
        loaded, report = loading
        if report["missing_keys"]:  # Transformers has made them up at random
            raise ModelError(f"its weights lack {min(report['missing_keys'])}")
    return loaded
