"""Tool calls in the harmony format: a message's recipient names the tool, and its text is the arguments as JSON."""

from dataclasses import dataclass

from megarl.families import harmony
from megarl.families.tool_call_parsers import Call, JsonFormat, Schema


@dataclass(frozen=True, kw_only=True)
class HarmonyFormat(JsonFormat):
    def read(self, text: str, tools: list[Schema], opened: str = "") -> tuple[str, list[Call]]:
        turn = harmony.Turn.of(harmony.pieces_of(text))
        return turn.final, self.calls_in(turn, tools)

    def calls_in(self, turn: harmony.Turn, tools: list[Schema]) -> list[Call]:
        """Returns the turn's call, if it has one. A malformed call keeps its name, under which its error comes back."""
        if not turn.call:
            return []
        name = turn.call.recipient.removeprefix(harmony.FUNCTIONS)
        text = f"{name} {turn.call.text.strip() or '{}'}"
        (call,), end = self._read_one(text, 0, tools)
        if not call.problem and end < len(text):
            call = Call("", {}, f"The tool call has {text[end : end + 30]!r} after its arguments.")
        return [call._replace(name=name)]


HARMONY = HarmonyFormat(opener="to=", name=r"(?P<name>\S+) ", thinking=())
