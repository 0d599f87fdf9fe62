"""Find the mathematical values in running text, and which of them are listed together."""

import re
from itertools import pairwise
from typing import NamedTuple

MAX_ANSWER_CHARACTERS = 2000
LISTING = re.compile(r"(?i)[,;&\s(]*(?:(?:and|or|maybe|perhaps|possibly)\b[,\s]*)*(?:[a-z]\w{0,3}\s*=)?\s*")
CORRECTION = re.compile(r"(?i)\b(?:wait|actually|oops|correction|mistake|wrong|incorrect|forgot|rather)\b")
# One dollar sign opens mathematics only if its partner is not the start of another price.
_DELIMITED = (
    r"\$\$[^$]{1,2000}\$\$|\\\[(?s:.{1,2000}?)\\\]|\\\((?s:.{1,2000}?)\\\)|\\begin\{(?s:.{1,2000}?)\\end\{\w+\*?\}"
    r"|(?<!\\)\$(?!\d[\d,.]*(?:\s+[a-zA-Z]{2,}\s|/[a-z]{3}))(?:\\.|[^$\n\\]){1,500}\$(?!\d)"
)
_COMMAND = r"\\(?:text\w*|math\w+|mbox|operatorname)\s*\{[^{}]*\}|\\[a-zA-Z]+|\\."
_FUNCTION = r"(?:sqrt|pi|sin|cos|tan|cot|csc|log|ln|exp|inf|infinity|[xyz]{2,3})(?![a-zA-Z])"
_VARIABLES = r"(?<=[\d^{}+*/=])[a-zA-Z]+|[a-z]{2,3}(?=\^|\s*[+=]|\s-\s)"
_WORD = (
    r"[a-zA-ZÀ-ÖØ-öø-ɏ\u0400-\u052f]{2,}(?:['’][a-z]+|-(?=\w))?"
    r"|[A-Z](?=-[a-z]{3})|[aAI](?:['’][a-z]+|(?= [a-z]{2}| \$?\d))|[\u3000-\u9fff\uac00-\ud7af，：；]"
)
_PAUSE = r"[,;:](?=\s)|\.(?!\d)|\n|\*\*(?!\d)|(?<![\w)])\*\*|[`\"“”✓✔✅→—]|</?[a-z]+>"
_PIECE = re.compile(rf"{_DELIMITED}|{_COMMAND}|{_FUNCTION}|{_VARIABLES}|(?P<prose>{_WORD}|{_PAUSE})|(?s:.)")
_MATHEMATICS = re.compile(r"[\d\\π∞½¼¾]|\$.+\$|\w\s*[+^=<>/]\s*\w|\b(?:pi|sin|cos|tan|cot|infinity)\b")
_SENTENCE_END = re.compile(rf"{_DELIMITED}|(?P<end>(?<![ap]\.m)[.?][*\"”)]*(?=\s|$)|(?<=[a-z])!|[。？\n])")
_JOINING = re.compile(  # 5 plus 3, and 2 hours 30 minutes
    r"(?i)\s*(?:(?:[a-z]+[,\s]+)?(?:and|plus|minus|times|over|(?:divided|multiplied) by)"
    r"|(?:hours?|minutes?|feet|foot|years?|pounds?),?)\s*"
)
_WORKING = re.compile(r"^(?!\W*[a-zA-Z](?:_\W?\w|\d)?\W{0,3}=)[^=]*=")  # an equation, but not x = 2
_ALTERNATIVE = re.compile(r"(?i)\b(?:or(?!,? (?:rather|actually|wait|no)\b)|alternatively)\b")
_DENIAL = re.compile(
    r"(?i)(?:\b(?:not|cannot|never|nor|negative|(?:less|greater) than)|n['’]t)(?: (?:be|equals?|to|is))*[\s*]*$"
)


class Span(NamedTuple):
    start: int
    end: int
    text: str


def sentences_in(text: str) -> list[str]:
    """Split the text into sentences. An alternative, such as "Or maybe 44.", joins the sentence before it."""
    ends = [0, *(match.end() for match in _SENTENCE_END.finditer(text) if match["end"]), len(text)]
    sentences: list[str] = []
    for sentence in (text[start:end].strip() for start, end in pairwise(ends)):
        if sentences and _ALTERNATIVE.match(sentence):
            sentences[-1] = f"{sentences[-1].rstrip('.')} {sentence}"
        elif re.search(r"[^\s*.#-]", sentence):
            sentences.append(sentence)
    return sentences


def values_in(text: str) -> list[Span]:
    """The stretches of mathematics between words and punctuation."""
    stretches = []
    start = 0
    depth = 0
    for piece in _PIECE.finditer(text):
        depth = max(0, depth + (piece[0] in ("(", "[", "{", "\\{")) - (piece[0] in (")", "]", "}", "\\}")))
        if piece["prose"] and not (depth and piece[0] in ",;"):
            stretches.append((start, text[start : piece.start()]))
            start = piece.end()
            depth = 0
    values = []
    for first, stretch in [*stretches, (start, text[start:])]:
        value = re.sub(r"^(?:[\s)=:#>*_]|- (?=\D))+|[\s(=?*_/-]+$", "", stretch[:MAX_ANSWER_CHARACTERS])
        value = value if re.search(r"[(\[]", value) else value.removesuffix(")")
        if _MATHEMATICS.search(value) and not re.match(r"(?:/[a-z]+)?\^", value):  # or it is the end of a unit
            first += stretch.index(value)
            values.append(Span(first, first + len(value), value))
    return values


def listed_values(text: str) -> list[list[Span]]:
    """The values, in groups of those that are listed together, as in "2, 3 and 5" or "30 or maybe 36"."""
    groups: list[list[Span]] = []
    for value in values_in(text):
        between = text[groups[-1][-1].end if groups else 0 : value.start].replace("*", "")
        if not groups or between.rstrip().endswith("=") or _WORKING.search(value.text):
            is_listed = False  # the result of some working stands alone
        elif between.strip() == ",":  # not "On day 3, 18 eggs remain"
            is_listed = not re.match(r"\s+(?!and\b|or\b)[a-z]{2}", text[value.end :])
        else:
            is_listed = bool(LISTING.fullmatch(between) or _JOINING.fullmatch(between)) or offers_another(between)
        groups.append([*groups.pop(), value] if is_listed else [value])
    return groups


def last_affirmed(text: str, groups: list[list[Span]]) -> list[Span]:
    """The last group that the text does not deny."""
    return next((group for group in reversed(groups) if not _DENIAL.search(text[: group[0].start][-40:])), [])


def offers_another(between: str) -> bool:
    """Whether the words between two values make the second an alternative, and not a correction."""
    is_short = len(between.split()) <= 6 and not re.search(r"[.\n]\s*\w.*\bor\b", between)
    return is_short and bool(_ALTERNATIVE.search(between)) and not CORRECTION.search(between)
