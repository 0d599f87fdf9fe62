"""Tool calls in a reply, read in each family's own format.

A reply is read from left to right, and a call is followed to its end by its own syntax, so that a tag inside an
argument is text. Transformers' parser, which would stop at such a tag, gives the arguments their schema's types.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from megarl.errors import first_line

Schema = dict[str, Any]
Decode = Callable[[str, int], tuple[Any, int]]  # from a text and a place to the value there and its end
THINKING_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
_DECODE_JSON: Decode = json.JSONDecoder().raw_decode
_SPACE = re.compile(r"\s*")
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}
_BARE_START = re.compile(
    r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]*)"(?P<arguments>,\s*"(?:parameters|arguments)")?'
)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    problem: str = ""  # why it cannot be run, for the model to read

    def plain(self, number: int) -> dict[str, Any]:
        """Returns the call as templates take it. Mistral's need an id of nine letters and digits."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": f"call{number:05d}", "type": "function", "function": function}


class _Malformed(Exception):
    def __init__(self, problem: str, position: int) -> None:
        self.call = Call("", {}, f"The tool call {problem}")
        self.position = position


@dataclass(frozen=True, kw_only=True)
class Format(ABC):
    opener: str  # a pattern
    closer: str = ""
    argument_closer: str = ""
    further_call: str = ""  # a pattern, if several calls can stand between one opener and its closer
    thinking: tuple[str, ...] = ("<think>",)

    def read(self, text: str, tools: list[Schema], opened: str = "") -> tuple[str, list[Call]]:
        """The reply without its calls, and the calls. Calls inside its thinking do not count.

        `opened` is the thinking tag that the prompt ends with, if any.
        """
        thought_ends = [THINKING_TAGS[tag] for tag in self.thinking]
        tags = "|".join(re.escape(tag) for tag in (*self.thinking, *thought_ends, self.argument_closer) if tag)
        marks = re.compile(f"(?P<call>{self.opener})|{tags}")
        calls: list[Call] = []
        spans: list[tuple[int, int]] = []
        position = words_start = _after(text, THINKING_TAGS[opened], 0) if opened else 0
        has_called = False
        while mark := marks.search(text, position):
            position = max(mark.end(), mark.start() + 1)  # an opener can be empty
            if mark[0] in self.thinking:
                position = words_start = _after(text, THINKING_TAGS[mark[0]], position)
            elif mark[0] in thought_ends:  # thinking that was never opened began at the start
                calls = []
                spans = []
                words_start = position
            elif mark["call"] is None:
                if has_called:  # an argument held this tag, so what seemed to be calls may be that argument's text
                    return text, [Call("", {}, f"The tool call has one {mark[0]} too many. No argument can hold it.")]
            elif self._begins_call(mark, tools, calls, words_start):
                found, position = self._read_one(text, mark.end(), tools)
                calls += found
                spans.append((mark.start(), position))
                has_called = True
        if not calls or any(call.problem for call in calls):
            return text, calls
        edges = [0, *(edge for span in spans for edge in span), len(text)]
        words = (text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
        return "".join(part for part in words if part.strip(" \n;,")).rstrip(), calls

    def _begins_call(self, opener: re.Match[str], tools: list[Schema], earlier: list[Call], words_start: int) -> bool:
        """Whether an opener outside the thinking does begin a call."""
        return True

    @abstractmethod
    def _parse(self, text: str, start: int, tools: list[Schema]) -> tuple[list[Call], int]:
        """The calls that follow an opener, and where they end. Raises `_Malformed`."""

    def _read_one(self, text: str, start: int, tools: list[Schema]) -> tuple[list[Call], int]:
        """Like `_parse`, but through the closer, and with a malformed call as a result."""
        start = skip_space(text, start)
        try:
            calls, end = self._parse(text, start, tools)
            while self.further_call and re.compile(self.further_call).match(text, skip_space(text, end)):
                further, end = self._parse(text, skip_space(text, end), tools)
                calls += further
            if not self.closer:
                return calls, end
            end = skip_space(text, end)
            if not text.startswith(self.closer, end):
                raise _Malformed(f"has {text[end : end + 30]!r} where {self.closer} should be.", end)
            return calls, end + len(self.closer)
        except _Malformed as error:
            call = error.call
            position = error.position
        following = re.compile(self.opener).search(text, position)
        end = following.start() if following else len(text)
        if self.closer and self.closer not in text[start:end]:
            call = Call("", {}, f"The tool call was cut off before {self.closer}.")
        if position == start:  # only the opener was there, perhaps as a word in a thought
            return [call], start
        return [call], min(end, _after(text, self.closer, position)) if self.closer else end


@dataclass(frozen=True, kw_only=True)
class JsonFormat(Format):
    """A call is one JSON object with its name and arguments, or `name` matches the name and the object follows."""

    name: str = ""
    is_list: bool = False  # of such objects
    decode: Decode = _DECODE_JSON

    def _parse(self, text: str, start: int, tools: list[Schema]) -> tuple[list[Call], int]:
        header = re.compile(self.name).match(text, start)
        if not header:
            raise _Malformed("has no name.", start)
        value, end = _json_at(text, header.end(), self.decode)
        if self.name:
            value = {"name": header["name"], "arguments": value}
        listed = value if self.is_list and isinstance(value, list) and value else [value]
        return [_from_object(call, tools) for call in listed], end


@dataclass(frozen=True, kw_only=True)
class BareJsonFormat(JsonFormat):
    """A call needs no tag before it, so its keys and its name distinguish it from an answer in JSON."""

    def _begins_call(self, opener: re.Match[str], tools: list[Schema], earlier: list[Call], words_start: int) -> bool:
        if opener["tag"]:
            return True
        begins_words = skip_space(opener.string, words_start) == opener.start()
        if not begins_words and (not earlier or earlier[-1].problem):  # it is quoted, or a part of the broken call
            return False
        try:
            value = _json_at(opener.string, opener.end())[0]
        except _Malformed:
            begun = _BARE_START.match(opener.string, opener.end())
            return bool(begun and (begun["arguments"] or _properties(begun["name"], tools) is not None))
        has_arguments = isinstance(value.get("parameters", value.get("arguments")), dict)
        looks_like_one = has_arguments and "name" in value and value.keys() <= _CALL_KEYS
        return looks_like_one or value.get("type") == "function" or _properties(value.get("name"), tools) is not None


@dataclass(frozen=True, kw_only=True)
class TaggedFormat(Format):
    """A call is a name, and then each argument as text between tags. The fields are patterns."""

    name: str
    argument_opener: str
    padding: str = ""  # around a value
    footer: str = ""
    before_next_argument: str = ""
    before_next_call: str

    def _parse(self, text: str, start: int, tools: list[Schema]) -> tuple[list[Call], int]:
        header = re.compile(self.name).match(text, start)
        if not header:
            raise _Malformed("has no name.", start)
        values: dict[str, str] = {}
        end = header.end()
        while argument := re.compile(rf"\s*{self.argument_opener}").match(text, end):
            key = argument["key"]
            value_end = text.find(self.argument_closer, argument.end())
            if value_end < 0:
                raise _Malformed(f"has no {self.argument_closer} after {key:.80}.", argument.end())
            end = value_end + len(self.argument_closer)
            if key in values:
                raise _Malformed(f"gives {key:.80} twice.", end)
            values[key] = text[argument.end() : value_end]
        for key, value in values.items():
            if self._runs_on(value, header["name"], set(values), tools):
                raise _Malformed(f"has no {self.argument_closer} after {key:.80}.", end)
        pattern = f"{self.argument_opener}{self.padding}(?P<value>.*?){self.padding}{self.argument_closer}"
        content = {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}
        call = _typed(header["name"], text[header.end() : end], content, tools)
        footer = re.compile(self.footer).match(text, end)
        return [call], footer.end() if footer else end

    def _runs_on(self, value: str, name: str, given: set[str], tools: list[Schema]) -> bool:
        """Whether a value lacks its closing tag, and so has taken in the next argument or call.

        The same characters could be one value that quotes an opening tag. The schemas decide: it has run on if the tag
        opens an argument that the tool takes and the call lacks, or the first argument of a call to one of the tools.
        """
        properties = _properties(name, tools)
        for argument in re.finditer(self.before_next_argument + self.argument_opener, value):
            if argument["key"] not in given and (properties is None or argument["key"] in properties):
                return True
        calls = re.finditer(rf"{self.before_next_call}\s*{self.name}\s*{self.argument_opener}", value)
        return any(properties is None or _properties(call["name"], tools) is not None for call in calls)


def _after(text: str, tag: str, start: int) -> int:
    """The position after the next `tag`, or the end of the text."""
    found = text.find(tag, start)
    return found + len(tag) if found >= 0 else len(text)


def skip_space(text: str, start: int) -> int:
    found = _SPACE.match(text, start)
    return found.end() if found else start


def _json_at(text: str, start: int, decode: Decode = _DECODE_JSON) -> tuple[Any, int]:
    """The JSON value that begins at `start`, and where it ends."""
    try:
        return decode(text, start)
    except json.JSONDecodeError as error:
        raise _Malformed(f"cannot be read: {error.msg}: character {error.pos - start}.", error.pos) from None
    except (ValueError, RecursionError) as error:
        raise _Malformed(f"cannot be read: {first_line(error):.200}", len(text)) from None


def _properties(name: Any, tools: list[Schema]) -> dict[str, Any] | None:
    """The parameters of the tool with this name, or None if there is no such tool."""
    for tool in tools:
        function = tool.get("function", tool)
        if name is not None and function.get("name") == name:
            parameters = function.get("parameters")
            return (parameters.get("properties") if isinstance(parameters, dict) else None) or {}
    return None


def _from_object(call: Any, tools: list[Schema]) -> Call:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return Call("", {}, "The tool call has no name.")
    if call.keys() - _CALL_KEYS and call.keys().isdisjoint(("arguments", "parameters")):
        return Call("", {}, "The tool call has other keys in place of its arguments.")
    arguments = call.get("arguments", call.get("parameters")) or {}
    if not isinstance(arguments, dict):
        return Call("", {}, "The tool call's arguments are not an object.")
    return _typed(call["name"], json.dumps(arguments), {"content": "json"}, tools)


def _typed(name: str, arguments: str, content: dict[str, Any], tools: list[Schema]) -> Call:
    """The call with its arguments parsed as `content` says, and cast to the types in the tool's schema."""
    from transformers.utils.chat_parsing import parse_response

    transform = {"function": {"name": "{name}", "arguments": "{content}"}}
    field = content | {"open_pattern": r"(?P<name>[^\n]*)\n", "transform": transform}
    template = {"start_anchor": "megarlbefore", "fields": {"call": field}}
    try:
        parsed = parse_response(f"{' '.join(name.split())}\n{arguments}", template, prefix="", tools=tools)
    except (ValueError, RecursionError) as error:
        return Call("", {}, f"The tool call cannot be read: {first_line(error):.200}")
    return Call(name, parsed["call"]["function"]["arguments"])
