"""Tool calls in a reply, read in each family's own format by Transformers' parser."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from megarl.errors import first_line

Schema = dict[str, Any]


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    problem: str = ""  # why it cannot be run, for the model to read

    def plain(self, number: int) -> dict[str, Any]:
        """As templates take it. Mistral's need an id of nine letters and digits."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": f"call{number:05d}", "type": "function", "function": function}


@dataclass(frozen=True)
class Format:
    """`opener` finds where each call begins. `field` is for Transformers' `parse_response`, which reads one call."""

    opener: str
    field: dict[str, Any]
    closer: str = ""  # the parser takes a call that was cut off before this, so it is checked here

    def read(self, text: str, tools: list[Schema]) -> tuple[str, list[Call]]:
        """The reply without its calls, and the calls. Those inside its thinking are only thoughts."""
        thoughts, end, rest = text.rpartition("</think>")
        said, *unfinished = rest.partition("<think>")
        starts = [found.start() for found in re.finditer(self.opener, said)]
        words, calls = said[: min(starts, default=len(said))], []
        for start, stop in zip(starts, [*starts[1:], len(said)], strict=False):
            part = said[start:stop]
            if self.closer and self.closer not in part:
                calls.append(Call("", {}, f"The tool call was cut off before {self.closer}."))
                continue
            if self.closer:
                part, _, after = part.partition(self.closer)
                words += after if after.strip() else ""
            calls += self._parse(part + self.closer, tools)
        if not calls or any(call.problem for call in calls):
            return text, calls
        return (thoughts + end + words + "".join(unfinished)).rstrip(), calls

    def _parse(self, text: str, tools: list[Schema]) -> list[Call]:
        from transformers.utils.chat_parsing import parse_response

        fields = {"tool_calls": self.field | {"repeats": True}}
        try:
            parsed = parse_response(text, {"start_anchor": "megarlbefore", "fields": fields}, prefix="", tools=tools)
        except (ValueError, RecursionError) as error:
            return [Call("", {}, f"The tool call cannot be read: {first_line(error.__cause__ or error)[:200]}")]
        found = [call["function"] for call in parsed.get("tool_calls", [])]
        if self is MISTRAL_LIST and found and isinstance(found[0], list):
            found = found[0]
        return [_checked(call) for call in found or [None]]


def _checked(call: Any) -> Call:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return Call("", {}, "The tool call has no name.")
    arguments = call.get("arguments", call.get("parameters")) or {}
    if not isinstance(arguments, dict):
        return Call("", {}, "The tool call's arguments are not an object.")
    return Call(call["name"], arguments)


_WHOLE = {"content": "json", "transform": {"type": "function", "function": "{content}"}}
_NAMED = {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}}


def _tagged(open_pattern: str, tag_pattern: str) -> Format:
    field = {"open_pattern": open_pattern, "close": "</tool_call>", "content": "xml-inline"}
    return Format("<tool_call>", field | {"content_args": {"tag_pattern": tag_pattern}} | _NAMED, "</tool_call>")


QWEN_JSON = Format("<tool_call>", {"open": "<tool_call>", "close": "</tool_call>"} | _WHOLE, "</tool_call>")
QWEN_XML = _tagged(
    r"<tool_call>\s*<function=(?P<name>[^>\n]+)>", r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
)
GLM = _tagged(
    r"<tool_call>\s*(?P<name>[^<\s]+)\s*", r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
)
_LLAMA_START = r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name"|type":\s*"function"))'
LLAMA = Format(_LLAMA_START, {"open_pattern": r"\s*(?:<\|python_tag\|>\s*)?(?=\{)"} | _WHOLE)
MISTRAL = Format(
    r"\[TOOL_CALLS\]",
    {"open_pattern": r"\[TOOL_CALLS\]\s*(?P<name>[^\[\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\]", "content": "json"} | _NAMED,
)
MISTRAL_LIST = Format(r"\[TOOL_CALLS\]", {"open": "[TOOL_CALLS]"} | _WHOLE)
FORMATS = (QWEN_JSON, QWEN_XML, GLM, LLAMA, MISTRAL, MISTRAL_LIST)
USUAL, NAMES = QWEN_JSON, "Qwen, Llama, Mistral and GLM"
