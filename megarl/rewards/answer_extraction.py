r"""Finding the answer that a text commits to. Nothing here looks at whether that answer is right.

The last marked answer wins: a \boxed{}, answer tags, GSM8K's ####, "Answer:" or "the answer is". A text that marks
none commits to the last value that it states.
"""

import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from megarl.families import harmony, thought_channel
from megarl.rewards import math_in_text
from megarl.rewards.math_in_text import CORRECTION, MAX_ANSWER_CHARACTERS, Span, sentences_in, values_in

THINKING_TAGS = {"<think>": "</think>", "<thinking>": "</thinking>", "[THINK]": "[/THINK]"}
THINKING_TAGS[thought_channel.OPEN] = thought_channel.CLOSE
MAX_MARKS = 64  # of each kind, counted from the end

_THINKING_TAG = re.compile("(" + "|".join(re.escape(tag) for pair in THINKING_TAGS.items() for tag in pair) + ")")
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{| +(?P<bare>[^\s${]+))")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(\S[^\n]*)")
_HEADING = re.compile(r"(?i)\W*(?:step|case|part) \d|\d+\.\s+\w")
_PHRASE = re.compile(
    r"(?im)(?P<label>\banswers?[*_ ]*[:：]|^answer - |^[#* ]*(?:final )?answer[* ]*$|答案[是为]?[:：]|答案[是为])"
    r"|\banswers?\**(?: to [^.\n]{1,40}?)? (?:is|are|(?:should|must|would|will) be|=)(?![a-z])\**:?"
)
_LEAD_IN = re.compile(r"\W*(?:(?:about|approximately|exactly|therefore|thus|indeed)\W*)?")
_RETRACTION = re.compile(
    r"(?i)\b(?:wait|oops|no|actually|sorry)\b.{0,30}?\b(?:(?:that|this)(?: is|['’]s| was) (?:wrong|incorrect|not right)"
    r"|I (?:forgot|was wrong|made an? (?:mistake|error)))"
)
_SUPPOSITION = re.compile(r"(?i)\b(?:if|whether|suppose|assume|assuming)\b[^.,\n]*$")
_TASK = re.compile(
    r"(?i)(?:^|,)\W*(?:find|compute|evaluate|simplify|calculate|determine|solve|express|convert|factor|expand)\b"
)
_INTERROGATIVE = re.compile(r"(?i)\b(?:what|which|how|when|where|who)\b|[\d$\\]")
_SUFFIX = re.compile(  # words that are a part of the value before them
    r"(?i)\s+(?:hundred|thousand|[mb]illion|trillion|dozen|percent|squared|cubed|factorial|[ap]\.?m"
    r"|halves|(?:third|quarter|fourth|fifth|tenth)s|or (?:more|less|fewer))\b"
)
_UNTIL_NEXT_NUMBER = re.compile(r"(?:(?:\^\{?|base |m)\d+|[^\d\n]){0,60}")
_ASIDE = re.compile(r"(?<=[\w$%}])\s+\((?!or\b)[^()]*[a-z]{3} [^()]*\)|(?<=\d)\s+\([\d\s+*×/.=-]+\)(?=\W*$)")


class Answer(NamedTuple):
    wording: str  # all of what was marked, or the closing sentence
    values: tuple[str, ...] = ()  # the mathematics in it: several if it lists several
    with_units: tuple[str, ...] = ()  # each value with the words after it


def opens_thinking(prompt: str) -> str:
    """Return the opening thinking tag that a rendered prompt ends with, or an empty string."""
    return next((tag for tag in THINKING_TAGS if prompt.rstrip().endswith(tag)), "")


def with_thinking_tags(turn: harmony.Turn) -> str:
    """Return a turn's final channel, after all else between thinking tags. No tag inside them can close them early."""
    rest = _THINKING_TAG.sub(" ", "\n".join(filter(None, [turn.thinking, turn.written_call])))
    return f"<think>{rest}</think>{turn.final}" if rest else turn.final


def outside_thinking(text: str) -> str:
    """Return the text without its thinking.

    Thinking that never closes runs to the end, and thinking that was never opened began at the start.
    """
    if turn := harmony.turn_in(text):
        text = turn.final
    kept: list[str] = []
    thinking = False
    for piece in _THINKING_TAG.split(text):
        if piece in THINKING_TAGS:
            thinking = True
        elif piece in THINKING_TAGS.values():
            kept = kept if thinking else []
            thinking = False
        elif not thinking:
            kept.append(piece)
    return "\n".join(kept)


def tagged_answer(text: str) -> str | None:
    _, opening, inside = text.rpartition("</answer>")[0].rpartition("<answer>")
    return inside.strip() if opening else None


def committed_answer(text: str, question: str = "", finished: bool = True) -> Answer | None:
    """Return the final answer of a text that has no thinking in it. What it repeats of `question` is no answer."""
    if len(question.split()) > 2:
        text = text.replace(question.strip(), "\n")
    return _marked(text) or _stated(text, question, finished)


def last_boxes(text: str, count: int) -> Answer:
    """Return the last `count` boxes as one answer, since a response may box several values one at a time."""
    return _of_boxes(text, list({box.text: box for box in reversed(_boxes(text))}.values())[:count][::-1])


def reference_answer(solution: Any) -> Answer:
    """Read a reference: a bare answer, or a worked solution, in which every box since the last correction counts."""
    if isinstance(solution, float):
        solution = format(Decimal(repr(solution) if solution.is_integer() else f"{solution:.15g}").normalize(), "f")
    text = outside_thinking(str(solution)).strip()
    marked = _marked(text)
    boxes = _closing_boxes(text, lambda between: not CORRECTION.search(between))
    if marked and boxes and boxes[-1].text in marked.values:
        return _of_boxes(text, boxes)
    return marked or (_stated(text) if len(sentences_in(text)) > 1 else None) or _read(text)


def final_answer(solution: Any) -> str:
    """Return a worked solution's answer alone."""
    return reference_answer(solution).wording


def _marked(text: str) -> Answer | None:
    """The last marked answer, or what the text states after taking that back."""
    position, answer = max(_delimited(text), key=lambda found: found[0], default=(-1, None))
    for phrase in reversed(list(_PHRASE.finditer(text, position + 1))[-MAX_MARKS:]):
        if announced := _announced(text, phrase, overrules=bool(answer)):
            return announced
    if answer and (retraction := _RETRACTION.search(text, position)):
        return _stated(text[retraction.end() :]) or Answer("")
    return answer


def _delimited(text: str) -> Iterator[tuple[int, Answer]]:
    """The answers in boxes, after #### and in answer tags, each with its position."""
    if boxes := _closing_boxes(text, _lists_boxes):
        yield boxes[-1].end - 1, _of_boxes(text, boxes)
    for line in list(_HASHES.finditer(text))[-MAX_MARKS:]:  # #### also starts a Markdown heading
        content = line[1].strip()
        is_last = not text[line.end() :].strip()
        is_bare = [value.text for value in values_in(content)] == [content]
        if (is_last or is_bare) and not _HEADING.match(content) and not _PHRASE.search(content):
            yield line.start(), _read(content)
    if (tagged := tagged_answer(text)) is not None:
        yield text.rfind("</answer>"), _marked(tagged) or _read(tagged)


def _boxes(text: str) -> list[Span]:
    r"""Those that are closed and hold something, without words such as \text{The answer is}. Of nested, the inner."""
    boxes = []
    for opening in list(_BOX.finditer(text))[-MAX_MARKS:]:
        inside = (opening["bare"] or "").rstrip(".,")
        end = opening.end()
        depth = 1
        for brace in () if opening["bare"] else re.compile(r"\\.|[{}]").finditer(text, end):
            depth += (brace[0] == "{") - (brace[0] == "}")
            if not depth:
                inside = text[end : brace.start()].strip()
                end = brace.end()
                break
        inside = re.sub(r"^\\text\{[a-zA-Z ]+(?: is|:) *(.*?)\}", r"\1", inside).strip()
        if inside and not _BOX.search(inside):
            boxes.append(Span(opening.start(), end, inside))
    return boxes


def _closing_boxes(text: str, joins: Callable[[str], bool]) -> list[Span]:
    """The last box, and those before it for as long as the text between them `joins` them."""
    boxes = _boxes(text)
    breaks = (at for at in reversed(range(1, len(boxes))) if not joins(text[boxes[at - 1].end : boxes[at].start]))
    return boxes[next(breaks, 0) :]


def _lists_boxes(between: str) -> bool:
    """Whether two boxes are listed side by side, or one is offered in the other's place."""
    between = re.sub(r"\$|\\[()\[\],;! ]|\\q?quad|\\text\w*|[{}*]", " ", between)
    on_separate_lines = "\n" in between and between.isspace()
    return not on_separate_lines and (
        bool(math_in_text.LISTING.fullmatch(between)) or math_in_text.offers_another(between)
    )


def _of_boxes(text: str, boxes: list[Span]) -> Answer:
    values = tuple(dict.fromkeys(box.text for box in boxes))
    return Answer(", ".join(values), values, _extended(text, boxes, _UNTIL_NEXT_NUMBER))


def _of_values(wording: str, text: str, groups: list[list[Span]]) -> Answer:
    values = math_in_text.last_affirmed(text, groups)
    return Answer(wording, _extended(text, values, _SUFFIX), _extended(text, values, _UNTIL_NEXT_NUMBER))


def _extended(text: str, spans: list[Span], by: re.Pattern[str]) -> tuple[str, ...]:
    """Each span's text, with what `by` matches right after it."""
    return tuple(span.text + (more[0] if (more := by.match(text, span.end)) else "") for span in spans)


def _announced(text: str, phrase: re.Match[str], overrules: bool) -> Answer | None:
    """What follows "Answer:" or "the answer is", unless that is only talk about an answer, or working follows."""
    rest = re.sub(r"^(?:\s|\*\*|__|[:}])+", "", text[phrase.end() : phrase.end() + MAX_ANSWER_CHARACTERS])
    sentence, *later = sentences_in(rest) or [""]
    is_first_step = "\n" in text[phrase.start() : phrase.end() + 4] and re.match(r"1\. +\S", rest)
    if not sentence or sentence.endswith("?") or is_first_step or _SUPPOSITION.search(text[: phrase.start()][-80:]):
        return None
    values = values_in(sentence)
    goes_on = any(map(values_in, later))
    leads = bool(values and _LEAD_IN.fullmatch(sentence[: values[0].start]))
    if not values:
        counts = not (overrules or goes_on) or (bool(phrase["label"]) and len(sentence.split()) == 1)
    elif phrase["label"]:
        counts = not goes_on or (leads and ("=" not in values[0].text or len(values[0].text) + 4 > len(sentence)))
    else:
        counts = leads and not (goes_on and CORRECTION.search(" ".join(later)))
    return _read(sentence) if counts else None


def _read(marked: str) -> Answer:
    """Read marked text as an answer: the value that it starts with, or else its last one."""
    text = _ASIDE.sub("", marked.strip()[-MAX_ANSWER_CHARACTERS:])
    groups = math_in_text.listed_values(text)
    explains = len(sentences_in(text)) > 1 or "=" in text or CORRECTION.search(text)
    if groups and _LEAD_IN.fullmatch(text[: groups[0][0].start]) and not explains:
        is_range = groups[1:] and text[groups[0][-1].end : groups[1][0].start].strip() in ("to", ",")
        groups = [groups[0] + groups[1] if is_range else groups[0]]
    return _of_values(marked.strip(), text, groups)


def _stated(text: str, question: str = "", finished: bool = True) -> Answer | None:
    """The last value in a text that marks no answer, unless the text ends by asking or was cut off while arguing."""
    asked = " ".join(question.lower().split())
    closing = ""
    for from_end, whole in enumerate(reversed(sentences_in(text[-4 * MAX_ANSWER_CHARACTERS :]))):
        sentence = _ASIDE.sub("", whole)
        repeats = len(sentence.split()) > 3 and " ".join(sentence.lower().split()).rstrip(".") in asked
        asks = sentence.rstrip('*"”)').endswith(("?", "？"))
        sets_a_task = _TASK.search(sentence) and not re.search(r"[=:]|\b(?:get|gives?|is|obtain)\b", sentence)
        if repeats or sets_a_task or (asks and _INTERROGATIVE.search(sentence)) or _BOX.search(sentence):
            break
        if asks or (sentence.startswith(("#", "Step")) and _HEADING.match(sentence) and "=" not in sentence):
            continue
        closing = closing or sentence
        if groups := math_in_text.listed_values(sentence):
            is_cut_off = not finished and not from_end and re.search(r"\w[^.!]*$", sentence[groups[-1][-1].end :])
            return None if is_cut_off else _of_values(closing, sentence, groups)
    return Answer(closing) if closing else None
