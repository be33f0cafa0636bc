"""Which of its own flags a vLLM that we start may be given. The connector judges the settings that result."""

from collections.abc import Sequence
from itertools import pairwise

from akv.system.contract import ModelError

_REFUSED = {
    "AKV starts vLLM on a socket for itself alone; AKV's own flags go before the --": (
        "--host --port --uds --api-key --model --served-model-name --root-path --ssl-keyfile --ssl-certfile --headless "
        "--grpc --grpc-port"
    ),
    "vLLM is sent only tokens; AKV's own flags go before the --": (
        "--chat-template --tool-call-parser --reasoning-parser --enable-auto-tool-choice"
    ),
    "it would change what the model's own distribution gives": (
        "--generation-config --override-generation-config --logprobs-mode --logits-processors --disable-sliding-window"
    ),
    "the tokenizer would be another revision's; download that revision, and give its folder as MODEL": "--revision",
    "the flags in a file cannot be checked; give them one by one": "--config",
}
_OTHER_CONNECTORS = ("--kv-transfer-config", "--kv-offloading-size", "--kv-offloading-backend")
# The flags that can bring in other machines, and their values that do not.
_ON_ONE_MACHINE = {
    **dict.fromkeys(("--nnodes", "-n"), ("1",)),
    **dict.fromkeys(("--data-parallel-address", "-dpa"), ("127.0.0.1", "localhost")),
    "--distributed-executor-backend": ("mp", "uni"),
}


def check_flags(flags: Sequence[str]) -> None:
    """Raises `ModelError`."""
    for name in map(_name, flags):
        for reason, names in _REFUSED.items():
            if name in names.split():
                raise ModelError(f"vLLM cannot be given {name}: {reason}")


def displacement(flags: Sequence[str]) -> str | None:
    """Why our connector must be left out, if it must."""
    given = next((name for name in map(_name, flags) if name in _OTHER_CONNECTORS), None)
    return given and f"{given} takes the place of AKV's connector"


def spans_machines(flags: Sequence[str]) -> bool:
    words = [word for flag in flags for word in flag.replace("_", "-").split("=", 1)]
    return any(name in _ON_ONE_MACHINE and value not in _ON_ONE_MACHINE[name] for name, value in pairwise(words))


def _name(flag: str) -> str:
    """vLLM also takes underscores for dashes, and `--flag.key` for a part of a value."""
    return flag.partition("=")[0].partition(".")[0].replace("_", "-")
