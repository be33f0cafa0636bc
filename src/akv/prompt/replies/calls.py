"""Reads the calls in a stretch of a reply that was set apart as calls."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from akv.prompt.replies.arguments import load_json, pattern_of, read_arguments
from akv.prompt.replies.deltas import Call, Text
from akv.prompt.replies.formats import ARGUMENTS, CallFormat, Json
from akv.prompt.replies.schemas import Tool

_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|[{}\[\],:]', re.DOTALL)


def read_calls(block: str, form: CallFormat, tools: Mapping[str, Tool], *, cut: bool) -> list[Call | Text] | None:
    """`block` runs from the opening marker up to the closing one. None if it is no call after all."""
    if form.named_in_json:
        return _read_objects(block.removeprefix(form.open), form, tools, cut=cut)
    if cut:
        return []
    found = pattern_of(form.spellings[0].partition(ARGUMENTS)[0].replace(form.open, f"{form.open} ")).match(block)
    if not found:
        return None
    tool = tools.get(found[1])
    arguments = read_arguments(block[found.end() :], form.arguments, tool and tool.schema)
    # In some formats any word after the marker reads as a name, so it takes a known name or arguments to be sure.
    return [Call(found[1], arguments)] if tool or arguments.startswith("{") else None


@dataclass(slots=True)
class _Object:
    start: int
    end: int
    members: dict[str, str] = field(default_factory=dict)  # values as they are written


def _read_objects(text: str, form: CallFormat, tools: Mapping[str, Tool], *, cut: bool) -> list[Call | Text] | None:
    objects = list(_objects(text, unclosed_tail="}" + form.after.removesuffix(form.close).strip()))
    names = [load_json(each.members.get("name", "")) for each in objects]
    # With no marker, only a tool's name tells a call from an answer in JSON.
    is_call = [isinstance(name, str) and bool(name) and bool(form.open or name in tools) for name in names]
    if not any(is_call):
        cut_in_name = not form.open and len(objects) == 1 and objects[0].members.keys() <= {"name"}
        return [] if cut and (form.open or (cut_in_name and not isinstance(names[0], str))) else None
    read: list[Call | Text] = []
    for each, name, called in zip(objects, names, is_call, strict=True):
        arguments = each.members.get("arguments") or each.members.get("parameters", "")
        call = Call(str(name), read_arguments("" if arguments == "null" else arguments, Json(), None))
        read.append(call if called else Text(text[each.start : each.end]))
    if cut:
        return read[:-1]
    rest = text[objects[-1].end :].lstrip("]},; \n").removeprefix("```")
    return [*read, Text(rest)] if rest else read


def _objects(text: str, unclosed_tail: str) -> Iterator[_Object]:
    """The outermost objects, found by their brackets alone so that malformed values can be passed on."""
    current, depth, last_string, key, value_start = _Object(0, 0), 0, "", "", 0
    for token in _JSON_TOKEN.finditer(text):
        sign = token[0]
        if depth == 0:
            if sign == "{":
                current, depth = _Object(token.start(), len(text)), 1
        elif sign in "{[":
            depth += 1
        elif depth > 1:
            depth -= sign in "}]"
        elif sign in ",}]":
            if key:
                current.members[key], key = text[value_start : token.start()].strip(), ""
            if sign != ",":
                current.end, depth = token.end(), 0
                yield current
        elif sign != ":":
            last_string = sign[1:-1]
        elif not key:
            key, value_start = last_string, token.end()
    if depth:
        if key:
            value = text[value_start:].strip()
            current.members[key] = value.removesuffix(unclosed_tail) if depth > 1 else value
        yield current
