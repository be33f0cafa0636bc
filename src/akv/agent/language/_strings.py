"""A policy's short string: `NAME:OPTION=VALUE,OPTION=VALUE`."""

import json
import re

from akv.agent.language._settings import OPTIONS, PolicyError, Settings, check_name, shown

_MAX_CHARACTERS = 65_536
_QUOTES = "\"'\u2018\u2019\u201c\u201d\u201e"
_OPTION = re.compile(r'([^=,]*+)=\s*+(?:("(?:[^"\\]|\\.)*+")\s*+|([^,]*+))(?:,|\Z)')


def split_string(text: str) -> tuple[str, dict[str, object]]:
    """The policy's name, and its options as text."""
    if not isinstance(text, str):
        raise PolicyError(f"a policy is a string such as 'auto' or 'rolling:keep=12', not {shown(text)}")
    if len(text) > _MAX_CHARACTERS:
        raise PolicyError(f"a policy has at most {_MAX_CHARACTERS:,} characters, and this one has {len(text):,}")
    name, _, rest = (part.strip() for part in text.partition(":"))
    first_word = re.split(r"[\s=,;(]", name)[0]
    if first_word != name and OPTIONS[check_name(first_word)]:
        raise PolicyError(f"a colon comes before a policy's options, as in {_example(first_word)}, not {shown(text)}")
    return check_name(name), split_options(name, rest)


def split_options(name: str, rest: str) -> dict[str, object]:
    """What follows the colon."""
    options: dict[str, object] = {}
    offset = 0
    while offset < len(rest):
        match = _OPTION.match(rest, offset)
        if match is None:
            raise PolicyError(_not_an_option(name, rest[offset:].partition(",")[0].strip(), options))
        option = match[1].strip()
        if option in options:
            raise PolicyError(f"the option {shown(option)} is given twice")
        options[option] = _unquoted(option, match[2]) if match[2] else _bare(option, match[3].strip())
        offset = match.end()
    return options


def write_string(settings: Settings) -> str:
    defaults = Settings(settings.name)
    written = [
        f"{option}={_written(getattr(settings, option))}"
        for option in OPTIONS[settings.name]
        if getattr(settings, option) != getattr(defaults, option) or (settings.name, option) == ("rolling", "keep")
    ]
    return f"{settings.name}:{','.join(written)}" if written else settings.name


def _written(value: object) -> str:
    if isinstance(value, frozenset):
        return "+".join(sorted(value))
    return str(value) if re.fullmatch(r"\w+", str(value)) else json.dumps(value, ensure_ascii=False)


def _unquoted(option: str, quoted: str) -> str:
    try:
        return str(json.loads(quoted))
    except ValueError:
        raise PolicyError(f"the value of {shown(option)} is in quotes, but is not a JSON string") from None


def _bare(option: str, value: str) -> str:
    if value.startswith(tuple(_QUOTES)):  # taken as text, the quotes would make a marker that never matches
        raise PolicyError(f"write the value of {shown(option)} bare or in straight double quotes, not {shown(value)}")
    return value


def _not_an_option(name: str, piece: str, earlier: dict[str, object]) -> str:
    if not OPTIONS[name]:
        return f"{name} takes no options"
    if not earlier:
        advice = f"write {_example(name)}"
    elif list(earlier)[-1] == "keep_tools":
        advice = "join tool names with +, as in keep_tools=read+grep"
    else:
        advice = "a comma starts the next option, so write numbers without one, and put text that has one in quotes"
    return f"expected OPTION=VALUE, not {shown(piece)}: {advice}"


def _example(name: str) -> str:
    return f"{name}:{OPTIONS[name][0]}=N"
