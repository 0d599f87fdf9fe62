r"""Finding the answer that a text commits to. Nothing here looks at whether that answer is right.

The last marked answer wins: a \boxed{}, answer tags, GSM8K's ####, "Answer:" or "the answer is". A text that marks
none commits to the last value that it states.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise
from typing import Any

THINKING_TAGS = {"<think>": "</think>", "<thinking>": "</thinking>", "[THINK]": "[/THINK]"}
MAX_ANSWER_CHARACTERS = 2000
MAX_BOXES = 64

_THINKING_TAG = re.compile("(" + "|".join(re.escape(tag) for pair in THINKING_TAGS.items() for tag in pair) + ")")
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{| +(?P<bare>[^\s${]+))")
_BRACE = re.compile(r"\\.|[{}]")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(\S[^\n]*)")
_HEADING = re.compile(r"\W*(?:step|case|part) \d|\d+\.\s+\w", re.IGNORECASE)
_PHRASE = re.compile(
    r"(?P<label>\banswers?[*_ ]*[:：]|^answer - |^[#* ]*(?:final )?answer[* ]*$|答案[是为]?[:：]|答案[是为])"
    r"|\banswers?\**(?: to [^.\n]{1,40}?)? (?:is|are|(?:should|must|would|will) be|=)(?![a-z])\**:?",
    re.IGNORECASE | re.MULTILINE,
)
# One dollar sign opens mathematics only if its partner is not the start of another price.
_DELIMITED = (
    r"\$\$[^$]{1,2000}\$\$|\\\[(?s:.{1,2000}?)\\\]|\\\((?s:.{1,2000}?)\\\)"
    r"|(?<!\\)\$(?!\d[\d,.]*\s+[a-zA-Z]{2,}\s)(?:\\.|[^$\n\\]){1,500}\$(?!\d)"
    r"|\\begin\{(?s:.{1,2000}?)\\end\{\w+\*?\}"
)
_PIECE = re.compile(
    rf"(?P<math>{_DELIMITED})|\\(?:text\w*|math\w+|mbox|operatorname)\s*\{{[^{{}}]*\}}|\\[a-zA-Z]+|\\."
    r"|(?:sqrt|pi|sin|cos|tan|cot|csc|log|ln|exp|inf|infinity|[xyz]{2,3})(?![a-zA-Z])"
    r"|(?<=[\d^{}+*/=])[a-zA-Z]+|[a-z]{2,3}(?=\^|\s*[+=]|\s-\s)"
    r"|(?P<word>[a-zA-Z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u0400-\u052f]{2,}(?:['’][a-z]+|-(?=\w))?"
    r"|[A-Z](?=-[a-z]{3})|[aAI](?:['’][a-z]+|(?= [a-z]{2}| \$?\d))|[\u3000-\u9fff\uac00-\ud7af，：；])"
    r"|(?P<pause>[,;:](?=\s)|\.(?!\d)|\n|\*\*(?!\d)|(?<![\w)])\*\*|[`\"“”✓✔✅→—]|</?[a-z]+>)|(?s:.)"
)
_SENTENCE_END = re.compile(rf"{_DELIMITED}|(?P<end>(?<![ap]\.m)[.?][*\"”)]*(?=\s|$)|(?<=[a-z])!|[。？\n])")
_DECORATION = re.compile(r"\$|\\[()\[\],;! ]|\\q?quad|\\text\w*|[{}*]")
_NAMING = r"(?:[a-z]\w{0,3}\s*=)?"
_LISTING = re.compile(rf"[,;&\s(]*(?:(?:and|or|maybe|perhaps|possibly)\b[,\s]*)*{_NAMING}\s*", re.IGNORECASE)
_JOINING = re.compile(
    r"\s*(?:[a-z]+[,\s]+)?(?:and|plus|minus|times|over|divided by|multiplied by)\s*"
    r"|\s*(?:hours?|minutes?|feet|foot|years?|pounds?),?\s*",
    re.IGNORECASE,
)
_WORKING = re.compile(r"^(?!\W*[a-zA-Z](?:_\W?\w|\d)?\W{0,3}=)[^=]*=")  # an equation, but not x = 2
_ALTERNATIVE = re.compile(r"\b(?:or(?!,? (?:rather|actually|wait|no)\b)|alternatively)\b", re.IGNORECASE)
_CORRECTION = re.compile(r"\b(?:wait|actually|oops|correction|mistake|wrong|incorrect|forgot|rather)\b", re.IGNORECASE)
_RETRACTION = re.compile(
    r"\b(?:wait|oops|no|actually|sorry)\b.{0,30}?"
    r"\b(?:(?:that|this)(?: is|['’]s| was) (?:wrong|incorrect|not right)"
    r"|I (?:forgot|was wrong|made (?:a mistake|an error)))",
    re.IGNORECASE,
)
_DENIAL = re.compile(
    r"(?:\b(?:not|cannot|never|nor|negative|(?:less|greater) than)|n['’]t)(?: (?:be|equals?|to|is))*[\s*]*$",
    re.IGNORECASE,
)
_SUPPOSITION = re.compile(r"\b(?:if|whether|suppose|assume|assuming)\b[^.,\n]*$", re.IGNORECASE)
_TASK = re.compile(
    r"(?:^|,)\W*(?:find|compute|evaluate|simplify|calculate|determine|solve|express|convert|factor|expand)\b",
    re.IGNORECASE,
)
_INTERROGATIVE = re.compile(r"\b(?:what|which|how|when|where|who)\b|[\d$\\]", re.IGNORECASE)
_SUFFIX = re.compile(
    r"\s+(?:hundred|thousand|million|billion|trillion|dozen|percent|squared|cubed|factorial|[ap]\.?m"
    r"|halves|(?:third|quarter|fourth|fifth|tenth)s|or (?:more|less|fewer))\b",
    re.IGNORECASE,
)
_ASIDE = re.compile(r"(?<=[\w$%}])\s+\((?!or\b)[^()]*[a-z]{3} [^()]*\)|(?<=\d)\s+\([\d\s+*×/.=-]+\)(?=\W*$)")


@dataclass(frozen=True)
class Answer:
    wording: str  # all of what was marked, or the closing sentence
    values: tuple[str, ...] = ()  # the mathematics in it: several if it lists several


@dataclass(frozen=True)
class _Span:
    start: int
    end: int
    text: str


def opens_thinking(prompt: str) -> str:
    """The opening tag that a rendered prompt ends with, if it does."""
    return next((tag for tag in THINKING_TAGS if prompt.rstrip().endswith(tag)), "")


def outside_thinking(text: str) -> str:
    """Thinking that never closes runs to the end, and thinking that was never opened began at the start."""
    kept: list[str] = []
    thinking = False
    for piece in _THINKING_TAG.split(text):
        if piece in THINKING_TAGS:
            thinking = True
        elif piece in THINKING_TAGS.values():
            if not thinking:
                kept.clear()
            thinking = False
        elif not thinking:
            kept.append(piece)
    return "\n".join(kept)


def tagged_answer(text: str) -> str | None:
    span = _last_tagged(text)
    return span.text if span else None


def committed_answer(text: str, question: str = "", finished: bool = True) -> Answer | None:
    """`text` has no thinking in it. What it repeats of `question` is no answer."""
    if len(question.split()) > 2:
        text = text.replace(question.strip(), "\n")
    return _marked(text) or _stated(text, question, finished)


def last_boxes(text: str, count: int) -> tuple[str, ...]:
    """For a question with several answers, which a response may box one at a time."""
    return tuple(dict.fromkeys(_without_introduction(box.text) for box in reversed(_boxes(text))))[:count][::-1]


def reference_answer(solution: Any) -> Answer:
    """A reference is a bare answer, or a worked solution, in which every box counts."""
    text = format(Decimal(f"{solution:.15g}"), "f") if isinstance(solution, float) else str(solution)
    if isinstance(solution, float) and solution.is_integer():
        text = format(Decimal(repr(solution)).to_integral(), "f")
    text = outside_thinking(text).strip()
    marked, boxes = _marked(text), _boxes(text)
    if marked and boxes and boxes[-1].text in marked.values:
        kept = [boxes.pop()]
        while boxes and not _CORRECTION.search(text[boxes[-1].end : kept[0].start]):
            kept.insert(0, boxes.pop())
        return _of_boxes(kept)
    if marked:
        return marked
    if len(_sentences(text)) > 1 and (stated := _stated(text, "", True)):
        return stated
    return _read(text)


def final_answer(solution: Any) -> str:
    """A worked solution's answer alone."""
    return reference_answer(solution).wording


def mathematics_in(text: str) -> list[str]:
    return [span.text for span in _values(text)]


def _marked(text: str) -> Answer | None:
    found = [*_boxed(text), *_hashed(text)]
    if tagged := _last_tagged(text):
        inside = _marked(tagged.text) or _read(tagged.text)
        found.append((tagged.end, inside))
    latest = max((place for place, _ in found), default=-1)
    for phrase in reversed(list(_PHRASE.finditer(text, latest + 1))[-MAX_BOXES:]):
        if answer := _announced(text, phrase, overrules=bool(found)):
            return answer
    if not found:
        return None
    if retraction := _RETRACTION.search(text, latest):
        return _stated(text[retraction.end() :], "", True) or Answer("")
    return next(answer for place, answer in found if place == latest)


def _last_tagged(text: str) -> _Span | None:
    end = text.rfind("</answer>")
    start = text.rfind("<answer>", 0, max(end, 0))
    return _Span(start, end, text[start + len("<answer>") : end].strip()) if start >= 0 else None


def _boxes(text: str) -> list[_Span]:
    """Those that are closed and hold something. Of nested boxes, the inner one."""
    boxes: list[_Span] = []
    for opening in list(_BOX.finditer(text))[-MAX_BOXES:]:
        if opening["bare"]:
            boxes.append(_Span(opening.start(), opening.end(), opening["bare"].rstrip(".,")))
            continue
        depth = 1
        for brace in _BRACE.finditer(text, opening.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                inside = text[opening.end() : brace.start()].strip()
                if inside and not _BOX.search(inside):
                    boxes.append(_Span(opening.start(), brace.end(), inside))
                break
    return boxes


def _boxed(text: str) -> Iterator[tuple[int, Answer]]:
    """The last box, with those that are listed beside it or offered in its place."""
    if boxes := _boxes(text):
        listed = [boxes.pop()]
        while boxes:
            between = _DECORATION.sub(" ", text[boxes[-1].end : listed[0].start])
            on_separate_lines = "\n" in between and between.isspace()
            if on_separate_lines or not (_LISTING.fullmatch(between) or _offers_another(between)):
                break
            listed.insert(0, boxes.pop())
        yield listed[-1].end - 1, _of_boxes(listed)


def _of_boxes(boxes: list[_Span]) -> Answer:
    values = tuple(dict.fromkeys(_without_introduction(box.text) for box in boxes))
    return Answer(", ".join(values), values)


def _without_introduction(boxed: str) -> str:
    r"""As in \boxed{\text{The answer is } 5}."""
    found = re.fullmatch(r"\\text\{[a-zA-Z ]+(?: is|:) *(.*?)\}(.*)", boxed)
    return (found[1] + found[2]).strip() if found else boxed


def _offers_another(between: str) -> bool:
    short = len(between.split()) <= 6 and not re.search(r"[.\n]\s*\w.*\bor\b", between)
    return short and bool(_ALTERNATIVE.search(between)) and not _CORRECTION.search(between)


def _hashed(text: str) -> Iterator[tuple[int, Answer]]:
    """#### also starts a Markdown heading, so before the last line only a bare value counts."""
    last_line = len(text.rstrip())
    for line in list(_HASHES.finditer(text))[-MAX_BOXES:]:
        content = line[1].strip()
        is_heading = _HEADING.match(content) or _PHRASE.search(content)
        if not is_heading and (line.end() >= last_line or mathematics_in(content) == [content]):
            yield line.start(), _read(content)


def _announced(text: str, phrase: re.Match[str], overrules: bool) -> Answer | None:
    """What follows "Answer:" or "the answer is", unless that is only talk about an answer."""
    rest = re.sub(r"^(?:\s|\*\*|__|[:}])+", "", text[phrase.end() : phrase.end() + MAX_ANSWER_CHARACTERS])
    sentence, *later = _sentences(rest) or [""]
    if not sentence or sentence.endswith("?") or _SUPPOSITION.search(text[: phrase.start()][-80:]):
        return None
    if "\n" in text[phrase.start() : phrase.end() + 4] and re.match(r"1\. +\S", rest):
        return None  # a numbered solution follows
    if later and _ALTERNATIVE.match(later[0]):
        sentence = f"{sentence.rstrip('.')} {later[0]}"
    values, answer = _values(sentence), _read(sentence)
    leads = bool(values) and _leads(sentence, values[0])
    working_goes_on = any(map(_values, later))
    if phrase["label"]:
        if values:
            is_bare = leads and ("=" not in values[0].text or len(values[0].text) + 4 > len(sentence))
            return answer if is_bare or not working_goes_on else None
        return answer if len(sentence.split()) == 1 or not (overrules or working_goes_on) else None
    if working_goes_on and _CORRECTION.search(" ".join(later)):
        return None
    return answer if leads or not (values or overrules or working_goes_on) else None


def _leads(text: str, value: _Span) -> bool:
    return bool(re.fullmatch(r"\W*(?:(?:about|approximately|exactly|therefore|thus|indeed)\W*)?", text[: value.start]))


def _read(marked: str) -> Answer:
    """Marked text that starts with a value means that value. Other prose means its last one."""
    marked = marked.strip()
    text = _ASIDE.sub("", marked[-MAX_ANSWER_CHARACTERS:])
    values = _values(text)
    groups = _grouped(text, values)
    if not groups:
        return Answer(marked)
    first = groups[0]
    explains = len(_sentences(text)) > 1 or "=" in text or _CORRECTION.search(text)
    if not _leads(text, values[0]) or explains:
        return Answer(marked, _affirmed(text, groups))
    if groups[1:] and text[first[-1].end : groups[1][0].start].strip() in ("to", ","):
        first = first + groups[1]
    return Answer(marked, _affirmed(text, [first]))


def _stated(text: str, question: str, finished: bool) -> Answer | None:
    """The last value in a text that marks no answer, unless the text ends by asking or was cut off while arguing."""
    asked = " ".join(question.lower().split())
    sentences = _sentences(text[-4 * MAX_ANSWER_CHARACTERS :])
    closing = None
    for number in reversed(range(len(sentences))):
        sentence = _ASIDE.sub("", sentences[number])
        repeats = len(sentence.split()) > 3 and " ".join(sentence.lower().split()).rstrip(".") in asked
        asks = sentence.rstrip('*"”)').endswith(("?", "？"))
        sets_a_task = _TASK.search(sentence) and not re.search(r"[=:]|\b(?:get|gives?|is|obtain)\b", sentence)
        if repeats or sets_a_task or (asks and _INTERROGATIVE.search(sentence)) or _BOX.search(sentence):
            break
        if asks or (sentence.startswith(("#", "Step")) and _HEADING.match(sentence) and "=" not in sentence):
            continue
        closing = closing or sentence
        if values := _values(sentence):
            last = number == len(sentences) - 1
            if last and not finished and re.search(r"\w[^.!]*$", sentence[values[-1].end :]):
                return None
            if number and _ALTERNATIVE.match(sentence):
                sentence = f"{sentences[number - 1].rstrip('.')} {sentence}"
            return Answer(closing, _affirmed(sentence, _grouped(sentence, _values(sentence))))
    return Answer(closing) if closing else None


def _affirmed(text: str, groups: list[list[_Span]]) -> tuple[str, ...]:
    """The last group that the text does not deny."""
    for group in reversed(groups):
        if not _DENIAL.search(text[: group[0].start][-40:]):
            suffixes = (_SUFFIX.match(text, value.end) for value in group)
            return tuple(v.text + (suffix[0] if suffix else "") for v, suffix in zip(group, suffixes, strict=True))
    return ()


def _grouped(text: str, values: list[_Span]) -> list[list[_Span]]:
    """Values that are listed together, as in "2, 3 and 5" or "30 or maybe 36"."""
    groups: list[list[_Span]] = []
    for value in values:
        between = text[groups[-1][-1].end : value.start].replace("*", "") if groups else None
        if between is None or "=" in between.rstrip()[-1:] or _WORKING.search(value.text):
            listed = False  # the result of some working stands alone
        elif between.strip() == ",":  # not "On day 3, 18 eggs remain"
            listed = not re.match(r"\s+(?!and\b|or\b)[a-z]{2}", text[value.end :])
        else:
            listed = bool(_LISTING.fullmatch(between) or _JOINING.fullmatch(between)) or _offers_another(between)
        if listed:
            groups[-1].append(value)
        else:
            groups.append([value])
    return groups


def _values(text: str) -> list[_Span]:
    """The stretches of mathematics between words and punctuation."""
    stretches, start, depth = [], 0, 0
    for piece in _PIECE.finditer(text):
        if piece[0] in ("(", "[", "{", "\\{"):
            depth += 1
        elif piece[0] in (")", "]", "}", "\\}"):
            depth = max(0, depth - 1)
        elif piece["word"] or (piece["pause"] and not (depth and piece[0] in ",;")):
            stretches.append((start, piece.start()))
            start, depth = piece.end(), 0
    values = []
    for first, last in [*stretches, (start, len(text))]:
        stretch = text[first:last]
        trimmed = re.sub(r"^(?:[\s)=:#>*_]|- (?=\D))+|[\s(=?*_/-]+$", "", stretch[:MAX_ANSWER_CHARACTERS])
        if trimmed.endswith(")") and not re.search(r"[(\[]", trimmed):
            trimmed = trimmed[:-1]
        is_exponent = trimmed.startswith("^") or trimmed in ("²", "³")  # of a unit
        if (
            re.search(r"[\d\\π∞½¼¾]|\$.+\$|\w\s*[+^=<>/]\s*\w|\b(?:pi|sin|cos|tan|cot|infinity)\b", trimmed)
            and not is_exponent
        ):
            first += stretch.index(trimmed)
            values.append(_Span(first, first + len(trimmed), trimmed))
    return values


def _sentences(text: str) -> list[str]:
    ends = [0, *(match.end() for match in _SENTENCE_END.finditer(text) if match["end"]), len(text)]
    pieces = (text[start:end].strip() for start, end in pairwise(ends))
    return [piece for piece in pieces if re.search(r"[^\s*.#-]", piece)]
