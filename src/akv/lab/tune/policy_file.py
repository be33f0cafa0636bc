"""Writes a policy as the TOML file that `akv serve --policy` takes."""

import json
from pathlib import Path

from akv.agent.language._strings import split_string
from akv.lab.errors import LabError

_HEADING = "# Written by akv tune."


def to_toml(policy: str) -> str:
    name, options = split_string(policy)
    lines = [_HEADING, f'policy = "{name}"']
    for option, text in options.items():
        value: object = text
        if option == "keep_tools":
            value = str(text).split("+")
        elif option != "request_marker" and str(text).isdigit():
            value = int(str(text))
        lines.append(f"{option} = {json.dumps(value, ensure_ascii=False)}")
    return "\n".join(lines) + "\n"


def check_replaceable(path: Path) -> None:
    try:
        if not path.parent.is_dir():
            raise LabError(f"cannot write {path}: there is no such folder")
        if path.exists() and not path.read_bytes().startswith(_HEADING.encode()):
            raise LabError(f"{path} exists, and akv tune did not write it: give another --output")
    except OSError as error:
        raise LabError(f"cannot write {path}: {error.strerror}") from error


def replace_file(path: Path, text: str) -> None:
    """An interruption leaves the old file or the new one."""
    partial = path.with_name(path.name + ".partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise LabError(f"cannot write {path}: {error.strerror}") from error
