"""Whether an answer equals the reference. Words and written-out numbers are compared here, the rest by math-verify."""

import re
from dataclasses import replace
from fractions import Fraction
from typing import Any

from megarl.rewards.answers import MAX_ANSWER_CHARACTERS, Answer, mathematics_in
from megarl.rewards.numerals import SCALES, Number, read_number, tidy, without_text_commands, without_unit

# A decimal stands for a value if it is right to six places and, however small the value, to about five digits.
ABSOLUTE_ERROR = Fraction(5, 10**7)
RELATIVE_ERROR = Fraction(2, 10**5)

_CHOICE = re.compile(r"(?:(?i:option|choice) )?(?:\( ?([A-J]) ?\)|([A-J])(?:[):.](?= |$)|$)):? ?(.*)")
_NAME = re.compile(r"(\\?[a-zA-Z]+(?:_\{?\w+\}?)?) ?= ?([^=]+)")
_EQUALS = re.compile(r"(?<![<>!\\])=")
_HEDGE = re.compile(r"\b(?:not|no|nor|neither|or|either|maybe|perhaps|if|whether)\b|n't")


def same_answer(given: Answer, reference: Answer, question: str = "") -> bool:
    if len(given.wording) > max(MAX_ANSWER_CHARACTERS, len(reference.wording)) and not given.values:
        return False
    if _spelling(given.wording) == _spelling(reference.wording):
        return True
    wanted = _words(reference.wording)
    if (choice := _CHOICE.fullmatch(wanted)) and (picked := _picked(_words(given.wording))):
        return picked == (choice[1] or choice[2])
    if choice and choice[3]:
        reference = Answer(choice[3])
    elif _is_prose(reference.wording) and not read_number(wanted):
        return _says(_words(given.wording).lower(), wanted.lower())

    values = [tidy(value) for value in given.values or [given.wording]]
    expected = ", ".join(tidy(value) for value in reference.values or [reference.wording])
    if scale := re.search(rf"(?i)\b(?:in|many) ({'|'.join(SCALES)})s?\b", question):  # "How many dozen?"
        values = [re.sub(rf" {scale[1]}s?\b", "", value) for value in values]
    if sum(map(len, values)) > MAX_ANSWER_CHARACTERS or not all(values):
        return False
    if any(_copied(value, expected, question) for value in values):
        return False
    is_wordy = re.search(r"(?<![\\\w])(?:[^\W\d_]{4}|[^\W\d_]{2,} )", without_text_commands(values[0]))
    if not given.values and is_wordy and not read_number(values[0]):
        return False  # words, where the reference is mathematics
    if values[1:] and _same(", ".join(values), expected):
        return True
    return all(_same(value, expected) for value in values)  # one value, or one in several forms


def _words(text: str) -> str:
    return without_text_commands(tidy(text)).replace("**", "").strip("\"'“”! ")


def _spelling(text: str) -> str:
    """What is left when only the way of typing differs. Case matters in formulas, but not in words."""
    text = re.sub(
        r"(?i)(?<=[\d ])([ap])\.?m\b\.?", lambda hour: f"{hour[1].lower()}m", without_text_commands(tidy(text))
    )
    text = re.sub(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}", lambda word: word[0].lower(), text)
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"\{(\w)\}", r"\1", text))


def _is_prose(reference: str) -> bool:
    """Letters in alphabetical order, as in xy or abc, are a product unless they are set as text."""
    words = _words(reference)
    if (
        len(words) < 2
        or not re.fullmatch(r"(?:[^\W\d_]|[ ,'.]|(?<=\w\w)-(?=\w\w))+", words)
        or words in ("pi", "infinity")
    ):
        return False
    is_product = list(words) == sorted(words) and words.islower() and words != "no" and words == tidy(reference)
    return bool(re.search(r"[^\W\d_]{2}", words)) and not is_product


def _says(given: str, wanted: str) -> bool:
    """The words alone, or a plain sentence that ends with them, or the words and then a reason."""
    article, word = r"(?:(?:the|an?) )?", re.escape(re.sub(r"^(?:the|an?) ", "", wanted))
    reason = r"(?:,? (?:because|since|as) .*| \((?!or ).*\))?"
    if wanted in ("yes", "no", "true", "false") and re.match(rf"{word}[,.!] ", given):
        return not re.search(r"\b(?:yes|no|true|false|or|maybe)\b", given[len(wanted) :])
    found = re.fullmatch(rf"(?:(.*)(?:\b(?:is|are|was|be|get)|'s|:) )?{article}{word}{reason}", given)
    return bool(found) and not (found and _HEDGE.search(found[1] or ""))


def _picked(given: str) -> str | None:
    """The letter of a multiple-choice answer. Naming two picks neither."""
    given = re.sub(r"^.*?\b(?:is|be):? (?=(?:option |choice )?\(?[A-J]\b)", "", given)
    found = _CHOICE.fullmatch(given.upper() if re.fullmatch(r"\(?[a-j]\)?", given) else given)
    if not found or re.search(r"\([A-J]\)|\b[A-J]\)|\b(?:or|and) [A-J]\b", found[3]):
        return None
    return found[1] or found[2]


def _copied(value: str, expected: str, question: str) -> bool:
    """Whether this is the expression that the question asks to work out. A finished number may well occur in both."""
    number = read_number(value)
    if (number and number.reduced) or _spelling(value) == _spelling(expected) or not re.search(r"[\d^]", value):
        return False
    if "," in value or _EQUALS.search(value) or re.search(r"\(\s*A\s*\)|\bA[.)] ", question):
        return False  # points, equations and choices are given in a question, not left to work out
    return _spelling(value) in map(_spelling, mathematics_in(question[-4 * MAX_ANSWER_CHARACTERS :]))


def _same(given: str, expected: str) -> bool:
    if _spelling(given) == _spelling(expected):
        return True
    if (choice := _CHOICE.fullmatch(without_text_commands(given))) and choice[3] and not _picked(choice[3]):
        given = choice[3]
    named, given_name = _NAME.fullmatch(expected), _NAME.fullmatch(given)
    number = read_number(named[2] if named else expected)
    if "\\approx" in given and "\\approx" not in expected:
        exact, _, rounded = given.rpartition("\\approx")
        wants_rounded = (number and number.form != "fraction") or not re.search(r"\d|\\pi", exact)
        given = (rounded if wants_rounded else exact).strip()
    elements, expected_elements = _elements(given), _elements(expected)
    if number:
        if named and given_name and named[1] != given_name[1]:
            return False
        return all(_is_number(_EQUALS.split(element)[-1].strip(), number) for element in _listed(given))
    if len(expected_elements) > 1 and _brackets(expected) in ("", "\\{\\}") and _brackets(given) in ("", "\\{\\}"):
        if not re.search(r"\\pm|\\mp", given + expected):
            return _same_set(elements, expected_elements)
    elif len(expected_elements) > 1 and _brackets(given) == _brackets(expected):
        return len(elements) == len(expected_elements) and all(map(_same, elements, expected_elements))
    return _verified(given, expected)


def _same_set(given: list[str], expected: list[str]) -> bool:
    if len(given) > 2 * len(expected):
        return False
    matches = [[_same(one, other) for other in expected] for one in given]
    return all(map(any, matches)) and all(map(any, zip(*matches, strict=True)))


def _brackets(text: str) -> str:
    """The pair that encloses all of the text, if one does."""
    found = re.fullmatch(r"(\\\{|[(\[])(.*?)(\\\}|[)\]])", text)
    if not found:
        return ""
    depth = 0
    for character in found[2]:
        depth += (character in "([{") - (character in ")]}")
        if depth < 0:
            return ""
    return found[1] + found[3]


def _elements(text: str) -> list[str]:
    width = len(_brackets(text)) // 2
    return _listed(text[width : len(text) - width])


def _listed(text: str) -> list[str]:
    """Split at the commas, ands and ors that are outside all brackets."""
    if read_number(text):
        return [text]  # its commas separate thousands
    text = re.sub(r",? ?(?:\\text ?\{ ?(?:and|or) ?\}|\b(?:and|or)\b)", ", ", text)
    parts, depth, start = [], 0, 0
    comma = r",(?!\d{3}\b)" if ", " in text or "=" in text else ","
    for mark in re.finditer(rf"[()\[\]{{}};]|{comma}", text):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if mark[0] in ",;" and not depth:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
    return [*parts, text[start:].strip()]


def _is_number(given: str, expected: Number) -> bool:
    """A reference that is written out asks for an answer that is: math-verify alone would pay 3 + 2 for 5."""
    if _brackets(given) in ("()", "\\{\\}") and len(_elements(given)) == 1:
        given = _elements(given)[0]
    number, is_whole = read_number(given), expected.value.denominator == 1
    if number is None:
        if is_whole or not re.search(r"\\|sqrt|pi|e", given):
            return False
        value = _parsed(given)[:1]  # an exact form such as \sqrt{2} may stand for the decimal that rounds it
        exact = value[0].doit() if value and getattr(value[0], "is_number", False) else None
        if exact is None or not exact.is_real or exact.is_rational:
            return False
        return expected.form != "fraction" and _close(Fraction(str(exact.evalf(30))), expected.value)
    if is_whole and number.form == "fraction" and expected.form != "fraction" and not expected.percent:
        return False
    if is_whole and number.form == "power of ten" and expected.form in ("decimal", "fraction"):
        return False
    readings = [(number.value, expected.value)]
    if number.percent != expected.percent:  # 25% answers both 25 and 0.25
        readings.append(
            (number.value / 100, expected.value) if number.percent else (number.value, expected.value / 100)
        )
    if number.form == expected.form == "fraction" or (is_whole and not expected.percent):
        return any(one == other for one, other in readings)
    return any(_close(one, other) for one, other in readings)


def _close(one: Fraction, other: Fraction) -> bool:
    return abs(one - other) <= min(ABSOLUTE_ERROR, RELATIVE_ERROR * abs(other))


def _parsed(text: str) -> list[Any]:
    """math-verify's own removal of units is off: it would take the c from a + c, and any closing text."""
    from math_verify import LatexExtractionConfig, parse

    latex = LatexExtractionConfig(boxed_match_priority=0)
    latex = replace(latex, normalization_config=replace(latex.normalization_config, units=False))
    text = without_unit(text)
    text = re.sub(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)\b(?<!e[-+]\d)", r"\1 \\times 10^{\2}", text)
    text = re.sub(r"(?<![\\a-zA-Z])(pi|sin|cos|tan|cot|csc|log|ln)\b", r"\\\1", text).replace("**", "^")
    return parse(f"\\boxed{{{text}}}", [latex], extraction_mode="first_match")


def _verified(given: str, expected: str) -> bool:
    """math-verify's own timeouts work here, because rewards run on a process's main thread."""
    from math_verify import verify

    ours, theirs = _parsed(given), _parsed(expected)
    if not verify(theirs, ours, allow_set_relation_comp=True):
        return False
    # It rounds to six places, to which all small numbers are equal.
    one, other = (getattr(parsed[0], "rhs", parsed[0]) for parsed in (ours, theirs))
    if getattr(one, "is_number", False) and getattr(other, "is_number", False) and "%" not in given + expected:
        one, other = one.doit().evalf(30), other.doit().evalf(30)
        if one.is_finite and other.is_finite:
            return bool(abs(one - other) <= float(RELATIVE_ERROR) * abs(other))
    return True
