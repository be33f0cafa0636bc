"""From a short string or a TOML file to a policy."""

import os
import tomllib
from pathlib import Path

from akv.agent._context import ChatTokenCounter
from akv.agent.language._policy import Policy
from akv.agent.language._settings import OPTIONS, PolicyError, check_name, hint, read_settings, shown
from akv.agent.language._strings import split_string

_MAX_FILE_BYTES = 16_384


def parse_policy(text: str, *, counter: ChatTokenCounter | None = None) -> Policy:
    """Reads a short string, such as `rolling:keep=12`. It opens nothing, so `text` may come from anyone."""
    name, options = split_string(text)
    if "tokenizer" in options:
        raise PolicyError("tokenizer is for load_policy and policy files: leave it out here, as a server uses its own")
    return Policy(read_settings(name, options), counter)


def load_policy(spec: str | os.PathLike[str], *, counter: ChatTokenCounter | None = None) -> Policy:
    """Reads a short string or a TOML file. Either may name a `tokenizer`, which is loaded unless `counter` is given."""
    if not isinstance(spec, os.PathLike) and not _names_a_file(spec):
        return _policy(*split_string(spec), counter, None)
    path = Path(os.path.expanduser(spec))
    try:
        return _policy(*_split_file(path), counter, path.parent)
    except PolicyError as error:
        raise PolicyError(f"{path}: {error}") from error


def _names_a_file(spec: object) -> bool:
    if not isinstance(spec, str) or spec.partition(":")[0].strip() in OPTIONS:
        return False
    has_folder = "=" not in spec and ("/" in spec or "\\" in spec)
    return has_folder or spec.lower().endswith(".toml") or os.path.exists(os.path.expanduser(spec))


def _split_file(path: Path) -> tuple[str, dict[str, object]]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PolicyError(f"cannot read the policy file: {error.strerror}") from error
    if len(data) > _MAX_FILE_BYTES:
        raise PolicyError(f"a policy file has at most {_MAX_FILE_BYTES:,} bytes")
    try:
        options = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise PolicyError(f"not UTF-8 text (at byte {error.start}); save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise PolicyError(f'not valid TOML: {error}. Its lines look like policy = "rolling" and keep = 12') from error
    for key, value in options.items():
        if isinstance(value, dict):
            raise PolicyError(f'{shown(key)} is a section, and a policy file has none: start with policy = "NAME"')
    if "policy" not in options:
        typos = [key for key in options if hint(key, ["policy"]) != "."]
        found = f" (not {shown(typos[0])})" if typos else ""
        raise PolicyError(f'it needs a line policy = "NAME"{found}, where NAME is one of {", ".join(OPTIONS)}')
    return check_name(options.pop("policy")), options


def _policy(name: str, options: dict[str, object], counter: ChatTokenCounter | None, folder: Path | None) -> Policy:
    tokenizer = options.pop("tokenizer", None)
    settings = read_settings(name, options, also_known=["tokenizer"])
    if tokenizer is not None and (not isinstance(tokenizer, str) or not tokenizer):
        raise PolicyError(f"tokenizer must be a Hugging Face name or a folder, not {shown(tokenizer)}")
    if tokenizer is not None and counter is None and settings.counts_tokens:
        counter = _load_counter(tokenizer, folder)
    return Policy(settings, counter)


def _load_counter(tokenizer: str, folder: Path | None) -> ChatTokenCounter:
    from akv.agent.policies.utils.tokenization import ModelTokenCounter

    tokenizer = os.path.expanduser(tokenizer)
    if folder is not None and os.path.isdir(folder / tokenizer):
        tokenizer = str(folder.absolute() / tokenizer)
    try:
        return ModelTokenCounter(tokenizer)
    except (ModuleNotFoundError, ValueError) as error:
        raise PolicyError(str(error)) from error
