"""Whether an answer equals the reference. Words and written-out numbers are compared here, the rest by math-verify."""

import re
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from math import gcd
from typing import Any

from megarl.rewards.answer_extraction import Answer
from megarl.rewards.math_in_text import MAX_ANSWER_CHARACTERS, values_in
from megarl.rewards.math_numbers import Number, read_number, tidy, without_text_commands, without_unit
from megarl.rewards.math_units import SCALES, currencies, known_units, units_differ

# A decimal stands for a value if it is right to six places and, however small the value, to about five digits.
ABSOLUTE_ERROR = Fraction(5, 10**7)
RELATIVE_ERROR = Fraction(2, 10**5)

_CHOICE = re.compile(r"(?:(?i:option|choice) )?(?:\( ?([A-J]) ?\)|([A-J])(?:[):.](?= |$)|$)):? ?(.*)")
_NAME = re.compile(r"(\\?[a-zA-Z]+(?:_\{?\w+\}?)?) ?= ?([^=]+)")
_EQUALS = re.compile(r"(?<![<>!\\])=")
_CLOCK = re.compile(r"\d\d?(?::[0-5]\d){1,2}(?:[ap]m)?")
_HEDGE = re.compile(r"\b(?:not|no|nor|neither|or|either|maybe|perhaps|if|whether)\b|n't")


def same_answer(given: Answer, reference: Answer, question: str = "") -> bool:
    values = [tidy(value) for value in given.values or [given.wording]]
    if sum(map(len, values)) > MAX_ANSWER_CHARACTERS or units_differ(_units(given), _units(reference)):
        return False
    if _spelling(given.wording) == _spelling(reference.wording):
        return True
    wanted = _words(reference.wording)
    if (choice := _CHOICE.fullmatch(wanted)) and (picked := _picked(_words(given.wording))):
        return picked == (choice[1] or choice[2])
    if choice and choice[3]:
        reference = Answer(choice[3])
    elif _is_prose(reference.wording) and not read_number(wanted):
        return _states(_words(given.wording).lower(), wanted.lower())

    expected = ", ".join(tidy(value) for value in reference.values or [reference.wording])
    if scale := re.search(rf"(?i)\b(?:in|many) ({'|'.join(SCALES)})s?\b", question):  # "How many dozen?"
        values = [re.sub(rf" {scale[1]}s?\b", "", value) for value in values]
    if not all(values) or any(_copied(value, expected, question) for value in values):
        return False
    is_time = _CLOCK.fullmatch(_spelling(expected)) and not re.search(r"(?i)\b(?:ratio|odds|scale)", question)
    if (terms := _terms(expected)) and (all(map(_terms, values)) or (is_time and gcd(*terms) > 1)):
        return all(_terms(value, not is_time) == _terms(expected, not is_time) for value in values)
    is_the_list = len(values) > 1 and _same(", ".join(values), expected)
    return is_the_list or all(_same(value, expected) for value in values)  # one value, or one in several forms


def _units(answer: Answer) -> set[str]:
    texts = [text.rpartition("=")[2].strip() for text in answer.with_units]
    return {unit for text in texts for unit in currencies(text) | known_units(_words(text))}


def _terms(text: str, reduced: bool = False) -> list[int]:
    """The numbers of a time or a ratio, such as 2:30 or 1:2:3, which math-verify would read as a division."""
    found = re.fullmatch(r"(\d+(?::\d+)+)(?:[ap]m)?", _spelling(text))
    terms = [int(term) for term in found[1].split(":")] if found else []
    return [term // (gcd(*terms) or 1) for term in terms] if reduced else terms


def _words(text: str) -> str:
    return without_text_commands(tidy(text)).replace("**", "").strip("\"'“”! ")


def _spelling(text: str) -> str:
    """What is left when only the way of typing differs. Case matters in formulas, but not in words."""
    text = re.sub(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}", lambda word: word[0].lower(), without_text_commands(tidy(text)))
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"\{(\w)\}", r"\1", text))


def _is_prose(reference: str) -> bool:
    """Whether the reference is words. Letters in alphabetical order, as in xy, are a product unless set as text."""
    words = _words(reference)
    is_product = list(words) == sorted(words) and words.islower() and words != "no" and words == tidy(reference)
    is_words = re.fullmatch(r"(?:[^\W\d_]|[ ,'.]|(?<=\w\w)-(?=\w\w))+", words) and re.search(r"\w\w", words)
    return bool(is_words) and not is_product and words not in ("pi", "infinity")


def _states(given: str, wanted: str) -> bool:
    """Whether `given` is the wanted words alone, a plain sentence that ends with them, or the words and a reason."""
    article = r"(?:(?:the|an?) )?"
    word = re.escape(re.sub(r"^(?:the|an?) ", "", wanted))
    reason = r"(?:,? (?:because|since|as) .*| \((?!or ).*\))?"
    if wanted in ("yes", "no", "true", "false") and re.match(rf"{word}[,.!] ", given):
        return not re.search(r"\b(?:yes|no|true|false|or|maybe)\b", given[len(wanted) :])
    found = re.fullmatch(rf"(?:(.*)(?:\b(?:is|are|was|be|get)|'s|:) )?{article}{word}{reason}", given)
    return found is not None and not _HEDGE.search(found[1] or "")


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
    return _spelling(value) in (_spelling(span.text) for span in values_in(question[-4 * MAX_ANSWER_CHARACTERS :]))


def _same(given: str, expected: str) -> bool:
    if _spelling(given) == _spelling(expected):
        return True
    if (choice := _CHOICE.fullmatch(without_text_commands(given))) and choice[3] and not _picked(choice[3]):
        given = choice[3]
    named = _NAME.fullmatch(expected)
    given_name = _NAME.fullmatch(given)
    number = read_number(named[2] if named else expected)
    if "\\approx" in given and "\\approx" not in expected:
        exact, _, rounded = given.rpartition("\\approx")
        wants_rounded = (number and number.form != "fraction") or not re.search(r"\d|\\pi", exact)
        given = (rounded if wants_rounded else exact).strip()
    if number:
        if named and given_name and named[1] != given_name[1]:
            return False
        return all(_is_number(_EQUALS.split(element)[-1].strip(), number) for element in _listed(given))
    (brackets, ours) = _elements(given)
    (expected_brackets, theirs) = _elements(expected)
    are_sets = {brackets, expected_brackets} <= {"", "\\{\\}"}
    if len(theirs) > 1 and are_sets and not re.search(r"\\pm|\\mp", given + expected):
        matches = [[_same(one, other) for other in theirs] for one in ours if len(ours) <= 2 * len(theirs)]
        return bool(matches) and all(map(any, matches)) and all(map(any, zip(*matches, strict=True)))
    if len(theirs) > 1 and not are_sets and brackets == expected_brackets:
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    return _verified(given, expected)


def _top_level(text: str) -> str:
    """The text with each pair of brackets and its content blanked out."""
    while (blanked := re.sub(r"[(\[{][^()\[\]{}]*[)\]}]", lambda pair: "#" * len(pair[0]), text)) != text:
        text = blanked
    return text


def _elements(text: str) -> tuple[str, list[str]]:
    """The pair of brackets that encloses all of the text, if one does, and what is listed inside."""
    found = re.fullmatch(r"(\\\{|[(\[])(.*?)(\\\}|[)\]])", text)
    if found and not re.search(r"[)\]}]", _top_level(found[2])):
        return found[1] + found[3], _listed(found[2])
    return "", _listed(text)


def _listed(text: str) -> list[str]:
    """Split at the commas, ands and ors that are outside all brackets."""
    if read_number(text):
        return [text]  # its commas separate thousands
    text = re.sub(r",? ?(?:\\text ?\{ ?(?:and|or) ?\}|\b(?:and|or)\b)", ", ", text)
    separator = r";|,(?!\d{3}\b)" if ", " in text or "=" in text else ";|,"
    cuts = [-1, *(mark.start() for mark in re.finditer(separator, _top_level(text))), len(text)]
    return [text[start + 1 : end].strip() for start, end in pairwise(cuts)]


def _is_number(given: str, expected: Number) -> bool:
    """Whether `given` is this number, written out. math-verify alone would accept 3 + 2 for 5."""
    brackets, inside = _elements(given)
    given = inside[0] if brackets in ("()", "\\{\\}") and len(inside) == 1 else given
    number = read_number(given)
    is_whole = expected.value.denominator == 1
    if number is None:  # an exact form such as \sqrt{2} may stand for the decimal that rounds it
        may_be_exact = not is_whole and expected.form != "fraction" and re.search(r"\\|sqrt|pi|e", given)
        exact = _constant(_parsed(given)) if may_be_exact else None
        if exact is None or not exact.is_real or exact.is_rational:
            return False
        return _close(Fraction(str(exact.evalf(30))), expected.value)
    if is_whole and number.form == "fraction" and expected.form != "fraction" and not expected.percent:
        return False
    if is_whole and number.form == "power of ten" and expected.form in ("decimal", "fraction"):
        return False
    readings = [[number.value, expected.value]]
    if number.percent != expected.percent:  # 25% answers both 25 and 0.25
        readings.append([side.value / (100 if side.percent else 1) for side in (number, expected)])
    must_be_exact = number.form == expected.form == "fraction" or (is_whole and not expected.percent)
    return any(one == other if must_be_exact else _close(one, other) for one, other in readings)


def _close(one: Fraction, other: Fraction) -> bool:
    return abs(one - other) <= min(ABSOLUTE_ERROR, RELATIVE_ERROR * abs(other))


def _parsed(text: str) -> list[Any]:
    """Parse with math-verify. Its removal of units is off: it would take the c from a + c, and any closing text."""
    from math_verify import LatexExtractionConfig, parse

    latex = LatexExtractionConfig(boxed_match_priority=0)
    latex = replace(latex, normalization_config=replace(latex.normalization_config, units=False))
    text = without_unit(text)
    text = re.sub(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)\b(?<!e[-+]\d)", r"\1 \\times 10^{\2}", text)
    text = re.sub(r"(?<![\\a-zA-Z])(pi|sin|cos|tan|cot|csc|log|ln)\b", r"\\\1", text).replace("**", "^")
    return parse(f"\\boxed{{{text}}}", [latex], extraction_mode="first_match")


def _constant(parsed: list[Any]) -> Any:
    """The value of what was parsed, or of its right side, if that has no variable in it."""
    value = getattr(parsed[0], "rhs", parsed[0]) if parsed else None
    return value.doit() if value is not None and getattr(value, "is_number", False) else None


def _verified(given: str, expected: str) -> bool:
    """Compare with math-verify. Its own timeouts work here, because rewards run on a process's main thread."""
    from math_verify import verify

    ours = _parsed(given)
    theirs = _parsed(expected)
    if not verify(theirs, ours, allow_set_relation_comp=True):
        return False
    # math-verify rounds to six places, to which all small numbers are equal.
    one = _constant(ours)
    other = _constant(theirs)
    if all(value is not None and value.is_finite for value in (one, other)) and "%" not in given + expected:
        return bool(abs((one - other).evalf(30)) <= float(RELATIVE_ERROR) * abs(other.evalf(30)))
    return True
