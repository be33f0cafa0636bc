"""The tokens a second that a dense model would reach at this machine's measured peaks."""

import os
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from akv.system.kernels.native.build import SOURCES, THIS_CPU


@dataclass(frozen=True, slots=True)
class Limits:
    peak_gflop_per_s: float
    memory_gb_per_s: float
    bytes_a_16_bit_weight: float

    @classmethod
    def measure(cls, threads: int) -> Self:
        flags = ["-std=c++17", "-O2", "-pthread", "-ffp-contract=fast", "-DAKV_BFLOAT16=1", *THIS_CPU, f"-I{SOURCES}"]
        with tempfile.TemporaryDirectory() as folder:
            compiler = shlex.split(os.environ.get("CXX") or "c++")
            subprocess.run([*compiler, *flags, Path(__file__).with_suffix(".cpp"), "-o", f"{folder}/peaks"], check=True)
            return cls(*map(float, subprocess.check_output([f"{folder}/peaks", str(threads)]).split()))

    def prefill(self, config: Any, mean_depth: float) -> float:
        attention = 2 * mean_depth * config.num_hidden_layers * config.num_attention_heads * _head_dim(config)
        return self.peak_gflop_per_s * 1e9 / (2 * (_weights_in_layers(config) + attention))

    def decode(self, config: Any, mean_depth: float, bytes_a_weight: float | None = None) -> float:
        bytes_a_weight = bytes_a_weight or self.bytes_a_16_bit_weight
        weights = _weights_in_layers(config) + config.vocab_size * config.hidden_size
        cache = 2 * mean_depth * config.num_hidden_layers * config.num_key_value_heads * _head_dim(config)
        return self.memory_gb_per_s * 1e9 / (weights * bytes_a_weight + 2 * cache)


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _weights_in_layers(config: Any) -> int:
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * _head_dim(config)
    return config.num_hidden_layers * config.hidden_size * (attention + 3 * config.intermediate_size)
