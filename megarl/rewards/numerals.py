"""Numbers that are written out in full, read exactly: 1,200 or 0.5 or 3/4 or 2e-12, with any unit after them."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_SIGNS = {
    **{"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div ", "⁄": "/", "π": r"\pi "},
    **{"∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≈": r"\approx ", "±": r"\pm ", "∪": r"\cup ", "°": r"^\circ "},
}
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boldsymbol)\s*\{([^{}]*)\}")
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?: \d{3})+|\d+)"
_DECIMAL = rf"(?:{_DIGITS}(?:\.\d*)?|\.\d+)"
_POWER = r"10 ?(?:\^|\*\*) ?[{(]? ?(?P<power>[-+]? ?\d{1,4}) ?[})]?"
_NUMBER = re.compile(
    r"(?:[€£¥₹]|USD|Rs\.?)? ?(?P<sign>[-+]?) ?[€£¥₹]?(?:"
    rf"(?:(?P<whole>\d+)(?: |(?=\\frac)))?(?:\\frac ?\{{ ?(?P<top>-?{_DIGITS}) ?\}} ?\{{ ?(?P<bottom>-?{_DIGITS}) ?\}}"
    rf"|(?P<over>{_DIGITS}) ?/ ?(?P<under>{_DIGITS}))"
    rf"|(?:(?P<mantissa>{_DECIMAL}) ?(?:\\times|\\cdot|\*|x) ?)?{_POWER}"
    rf"|(?P<decimal>{_DECIMAL})(?:[eE](?P<exponent>[-+]?\d{{1,4}}))?"
    r")(?P<rest>.*)"
)
_ABBREVIATIONS = (
    r"[kcmnμ]?[mgsL]|m?l|h|[KNJVWACFTΩ]|[kMG](?:B|W|Wh|J|Hz|Pa)|Hz|Pa|ft|in|yd|mi|lbs?|oz|mph|kph|hrs?|mins?|sec|mol"
    r"|st|nd|rd|th"
)
_UNIT = re.compile(
    rf"(?: ?\^ ?\{{? ?\\circ ?\}}? ?[CF]?|\\degree|(?:{_ABBREVIATIONS})\b|/[a-z]{(3,)}| ?[€£¥₹]| ?[\u3400-\u9fff]+"
    rf"| (?:(?:{_ABBREVIATIONS})(?![^\W\d_])|[^\W\d_]{{2,}}))"
    r"(?:[^\W\d_]|[ ./()'-]|\\cdot|\^ ?\{?-?[123]\}?|(?<=m)[23])*"
)
# Words after a number that change its value or take it back, and letters that are more likely a product.
_NO_UNIT = re.compile(
    r"\b(?:or|not|is|pi|sqrt|root|squared|cubed|factorial|halves|half|(?:third|fourth|fifth|tenth)s|plus|minus|negative"
    rf"|{'|'.join(SCALES)}|[xyz]{{2,3}}|abc?)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Number:
    value: Fraction  # for a percentage, the number before the sign
    form: Literal["decimal", "fraction", "scientific", "power of ten"]
    percent: bool = False
    reduced: bool = True


def tidy(text: str) -> str:
    """LaTeX without delimiters, spacing and emphasis, and with Unicode's signs spelled out."""
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", lambda raised: f"^{{{raised[0].translate(_SUPERSCRIPTS)}}}", text)
    text = unicodedata.normalize("NFKC", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text))
    text = re.sub(r"√\s*(?:\(([^()]*)\)|(\d+|\w))", lambda root: rf"\sqrt{{{root[1] or root[2]}}}", text)
    text = text.translate(str.maketrans(_SIGNS)).replace("{,}", ",")
    text = re.sub(r"\\\\|(\\?\$|\\[()\[\]]|\\!\s*|\\(?:left|right|displaystyle)\b|`)", _unless_a_new_row(""), text)
    text = re.sub(r"\\\\|(\\[,;: ]|\\q?quad\b|~(?!=))", _unless_a_new_row(" "), text)
    text = re.sub(r"\\[dtc]frac", r"\\frac", text)
    text = re.sub(r"\\frac ?(?:(\d)|\{(\d+)\}) ?(?:(\d)|\{(\d+)\})", r"\\frac{\1\2}{\3\4}", text)
    text = re.sub(r"\\frac ?(\\pi) ?(\d)", r"\\frac{\1}{\2}", text).replace("\\varnothing", "\\emptyset")
    return " ".join(text.split()).strip("*_ ").removesuffix(".").strip("*_ ")


def _unless_a_new_row(replacement: str) -> Callable[[re.Match[str]], str]:
    return lambda match: replacement if match[1] else match[0]


def without_text_commands(text: str) -> str:
    for _ in range(2):  # one may hold another
        text = _TEXT.sub(r" \1", text)
    return " ".join(text.split())


def without_unit(tidied: str) -> str:
    """An expression without the words after it. A single letter there is more likely a variable."""
    found = re.fullmatch(r"(.*?(?:[\d})]|\\pi)) ?((?:\\(?:text|mbox|mathrm)\b| [a-zA-Z]{2}).*)", tidied)
    unit = f" {without_text_commands(found[2])}" if found else ""
    is_function = re.match(r" (?:sin|cos|tan|cot|sec |csc|log|ln)", unit)
    return found[1] if found and _UNIT.fullmatch(unit) and not _NO_UNIT.search(unit) and not is_function else tidied


def read_number(tidied: str) -> Number | None:
    """None for anything that is still to be worked out, such as 3 + 2 or 4!."""
    if (word := without_text_commands(tidied).lower()) in _WORDS:
        return Number(Fraction(_WORDS.index(word)), "decimal")
    if repeating := re.fullmatch(r"(-?)(\d*\.(\d*))\\(?:overline|bar) ?\{?(\d+)\}?", tidied):
        tail = Fraction(int(repeating[4]), (10 ** len(repeating[4]) - 1) * 10 ** len(repeating[3]))
        return Number((Fraction(f"0{repeating[2]}") + tail) * (-1 if repeating[1] else 1), "fraction")
    found = _NUMBER.fullmatch(without_text_commands(tidied))
    if not found:
        return None
    rest, sign = found["rest"], -1 if found["sign"] == "-" else 1
    factor = Fraction(sign)
    if scale := re.match(rf" ({'|'.join(SCALES)})\b", rest, re.IGNORECASE):
        factor, rest = factor * SCALES[scale[1].lower()], rest[scale.end() :]
    if percent := re.match(r" ?(?:\\?%|per ?cent\b)", rest):
        rest = rest[percent.end() :]
    one_letter_as_text = len(rest.strip()) == 1 and rest.strip().isalpha() and _TEXT.search(tidied)
    if rest and not one_letter_as_text and (not _UNIT.fullmatch(rest) or _NO_UNIT.search(rest)):
        return None
    if top := found["top"] or found["over"]:
        bottom = _exact(found["bottom"] or found["under"])
        if not bottom:
            return None
        part = _exact(top) / bottom
        if found["whole"] and not 0 < part < 1:
            return None
        reduced = part.denominator == abs(bottom) != 1
        return Number(factor * (int(found["whole"] or 0) + part), "fraction", bool(percent), reduced)
    digits, power = found["decimal"] or found["mantissa"], found["power"] or found["exponent"]
    value = factor * _exact(digits or "1") * Fraction(10) ** int(_exact(power or "0"))
    if not power:
        return Number(value, "decimal", bool(percent))
    return Number(value, "scientific" if digits else "power of ten", bool(percent))


def _exact(digits: str) -> Fraction:
    return Fraction(re.sub("[, ]", "", digits))
