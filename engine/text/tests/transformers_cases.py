"""Asks transformers what templates should render.

    python transformers_cases.py FOLDER

checks the expected texts in the Jinja crate's tests, and writes NAME.json beside each NAME.jinja in FOLDER. The
test `templates` compares with those files when PLIMSOLL_TEMPLATES names the folder, on the same day.
"""

import copy
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

Json = dict[str, Any]

TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "", "pad_token": ""}
SWITCHES: list[Json] = [
    {},
    {"enable_thinking": True},
    {"enable_thinking": False},
    {"reasoning_effort": "high", "thinking": True, "date_string": "1 May 2001", "preserve_thinking": True},
]
# Signs that a template has printed a value that it was not written for.
GARBLED = ["None<", "None\n", "{'city'", "'type': 'text'", '"type": "text"', "developer"]

PROPERTIES = {
    "city": {"type": "string", "description": 'A town, such as "Zürich" <b>&\'s'},
    "unit": {"type": "string", "enum": ["°C", "°F"], "default": "°C", "description": "Scale"},
    "days": {"type": "integer", "minimum": 1, "description": "How many"},
    "ratio": {"type": "number", "default": 1e-07, "nullable": True, "description": "Part"},
    "exact": {"type": "boolean", "description": "Whether"},
    "tags": {"type": "array", "items": {"type": "string"}, "description": "Labels"},
    "box": {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"], "description": "Area"},
}
ODD_PROPERTIES = {
    "rows": {"type": "array"},
    "items": {"type": "array", "items": {"type": "object", "properties": {"n": {"type": ["integer", "null"]}}}},
    "either": {"oneOf": [{"type": "string", "description": "a"}, {"type": "integer", "default": 3}]},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None, "title": "Maybe"},
    "Zed": {"type": ["string", "null"]},
}
ARGUMENTS = {
    "city": 'Zürich "old"\ntown',
    "days": 3,
    "ratio": 2.5e-08,
    "exact": True,
    "tags": ["a", "b'c"],
    "box": {"x": -1.0, "y": None},
}


def tool(name: str, properties: Json) -> Json:
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}


def turn(role: str, content: Any, **others: Any) -> Json:
    return {"role": role, "content": content, **others}


def call(number: int, name: str, arguments: Json) -> Json:
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def parts(*texts: str) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]


def conversations() -> Iterator[tuple[list[Json], list[Json], list[str]]]:
    """Messages, tools, and the texts without which a rendering has lost something."""
    system, user = turn("system", " Be brief.\n"), turn("user", "  Héllo <b> 'a' \"b\" {{ c }} 🦙\n")
    again, answer = turn("user", "And then?"), turn("assistant", "\nIt rains. ")
    tools = [tool("forecast", PROPERTIES), tool("get_clock", {})]
    calls = [call(1, "forecast", ARGUMENTS), call(2, "get_clock", {})]
    results = [turn("tool", f'{{"said": "result{n}"}}', tool_call_id=f"call0000{n}", name="forecast") for n in (1, 2)]
    thought = {"reasoning_content": "\nLet me see.\n"}
    for start in ([user], [system, user]):
        yield start, [], ["Héllo"]
        yield [*start, answer], [], ["It rains."]
        yield [*start, answer, again], [], ["It rains."]
        yield [*start, {**answer, **thought}], [], ["It rains."]
        yield [*start, {**answer, **thought}, again], [], ["It rains."]
        yield [*start, turn("assistant", "<think>\nHm.\n</think>\n\nIt rains."), again], [], ["It rains."]
        yield start, tools, ["get_clock"]
        yield start, [tool("odd_one", ODD_PROPERTIES)], ["odd_one"]
        contents: list[Json] = [{"content": ""}, {"content": None}, {"content": "Wait."}, {"content": "", **thought}]
        for content, count in itertools.product(contents, (1, 2)):
            calling = [*start, {"role": "assistant", **content, "tool_calls": calls[:count]}]
            said = ["Wait."] * bool(content["content"]) + ["Be brief."] * (system in start)
            yield calling, tools, ["Looks it up", "town", "b'c", *said]
            for end in ([], [answer, again]):
                yield [*calling, *results[:count], *end], tools, ["Looks it up", "b'c", f"result{count}", *said]
    yield [turn("developer", "Be brief."), user], [], ["Be brief."]
    yield [turn("user", parts("First.", " Second."))], [], ["Second."]
    yield [turn("system", parts("Be brief.")), user, turn("assistant", parts("It", " rains.")), again], [], ["rains."]


def render(source: str, messages: list[Json], **options: Any) -> str | None:
    try:
        rendered: Any = render_jinja_template([messages], chat_template=source, **TOKENS, **options)
        return str(rendered[0][0])
    except Exception:  # noqa: BLE001 (a template can raise anything)
        return None


def is_faulty(source: str, text: str, messages: list[Json], **options: Any) -> bool:
    """Whether `text` lacks a second call, or reasoning that it would have as a part, or has a preamble too late."""
    first_calls, with_parts = copy.deepcopy(messages), copy.deepcopy(messages)
    for message in first_calls:
        del message.get("tool_calls", [])[1:]
    for message in with_parts:
        if thought := message.get("reasoning_content"):
            message["content"] = [{"type": "thinking", "thinking": thought}, *parts(message["content"])]
    as_part = render(source, with_parts, **options) or ""
    return (
        (first_calls != messages and render(source, first_calls, **options) == text)
        or ("Let me see." in as_part and "Let me see." not in text and "'thinking':" not in as_part)
        or 0 <= text.find("result1") < text.find("Wait.")
    )


def cases(source: str) -> Iterator[Json]:
    for (messages, tools, kept), kwargs in itertools.product(conversations(), SWITCHES):
        prompt = messages[-1]["role"] != "assistant"
        options = {"tools": tools or None, "add_generation_prompt": prompt, **kwargs}
        text = render(source, messages, **options)
        garbled = text is not None and any(sign in text and sign not in source for sign in GARBLED)
        whole = text is not None and not garbled and all(part in text for part in kept)
        whole = whole and not is_faulty(source, text or "", messages, **options)
        # Clients send arguments as a string.
        sent = copy.deepcopy(messages)
        for each in itertools.chain.from_iterable(message.get("tool_calls", []) for message in sent):
            each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
        expected = text if whole else None
        yield {"messages": sent, "tools": tools, "kwargs": kwargs, "prompt": prompt, "kept": kept, "text": expected}


def check_constructs() -> None:
    file = json.loads((Path(__file__).parent / "../jinja/tests/constructs.json").read_text())
    wrong = [
        f"{source!r} renders {text!r}, not {expected!r}"
        for source, expected in file["cases"]
        if (text := render(source, [], **file["variables"])) != expected
    ]
    if wrong:
        sys.exit("\n".join(wrong))


if __name__ == "__main__":
    check_constructs()
    for path in sorted(Path(sys.argv[1]).glob("*.jinja")):
        path.with_suffix(".json").write_text(json.dumps(list(cases(path.read_text()))))
