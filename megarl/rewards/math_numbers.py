"""Numbers that are written out in full, read exactly: 1,200 or 0.5 or 3/4 or 2e-12, with any unit after them."""

import re
import unicodedata
from fractions import Fraction
from typing import Literal, NamedTuple

from megarl.rewards.math_units import SCALES, is_unit

_SCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺₀₁₂₃₄₅₆₇₈₉", "0123456789-+0123456789")
_SIGNS = {
    **{"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div ", "⁄": "/", "π": r"\pi "},
    **{"∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≈": r"\approx ", "±": r"\pm ", "∪": r"\cup ", "°": r"^\circ "},
}
_REWRITES = {
    r"√\s*(?:\(([^()]*)\)|(\d+|\w))": r"\\sqrt{\1\2}",
    r"(\\\\)|\\?\$|\\[()\[\]]|\\!\s*|\\(?:left|right|displaystyle)\b|`": r"\1",  # the \\ of a matrix stays
    r"(\\\\)|\\[,;: ]|\\q?quad\b|~(?!=)": r"\1 ",
    r"\\[dtc]frac": r"\\frac",
    r"\\frac ?(?:(\d|\\pi)|\{(\d+)\}) ?(?:(\d)|\{(\d+)\})": r"\\frac{\1\2}{\3\4}",
    r"\\varnothing": r"\\emptyset",
}
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boldsymbol)\s*\{([^{}]*)\}")
_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?: \d{3})+|\d+)"
_DECIMAL = rf"(?:{_DIGITS}(?:\.\d*)?|\.\d+)"
_FRACTION = rf"\\frac ?\{{ ?(?P<top>-?{_DIGITS}) ?\}} ?\{{ ?(?P<bottom>-?{_DIGITS}) ?\}}"
_POWER = r"10 ?(?:\^|\*\*) ?[{(]? ?(?P<power>[-+]? ?\d{1,4}) ?[})]?"
_NUMBER = re.compile(
    r"(?:[€£¥₹]|USD|Rs\.?)? ?(?P<sign>[-+]?) ?[€£¥₹]?(?:"
    rf"(?:(?P<whole>\d+)(?: |(?=\\frac)))?(?:{_FRACTION}|(?P<over>{_DIGITS}) ?/ ?(?P<under>{_DIGITS}))"
    rf"|(?:(?P<mantissa>{_DECIMAL}) ?(?:\\times|\\cdot|\*|x) ?)?{_POWER}"
    rf"|(?P<decimal>{_DECIMAL})(?:[eE](?P<exponent>[-+]?\d{{1,4}}))?"
    rf")(?: (?P<scale>(?i:{'|'.join(SCALES)}))\b)?(?P<percent> ?(?:\\?%|per ?cent\b))?(?P<unit>.*)"
)


class Number(NamedTuple):
    value: Fraction  # for a percentage, the number before the sign
    form: Literal["decimal", "fraction", "scientific", "power of ten"]
    percent: bool = False
    reduced: bool = True


def tidy(text: str) -> str:
    """LaTeX without delimiters, spacing and emphasis, and with Unicode's signs spelled out."""
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", lambda raised: f"^{{{raised[0].translate(_SCRIPTS)}}}", text)
    text = re.sub("[₀-₉]+", lambda lowered: f"_{{{lowered[0].translate(_SCRIPTS)}}}", text)
    text = unicodedata.normalize("NFKC", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text))
    for pattern, replacement in _REWRITES.items():
        text = re.sub(pattern, replacement, text)
    text = re.sub(r"(?i)(?<=[\d {])([ap])\.?m\b\.?", lambda half: f"{half[1].lower()}m", text)
    text = text.translate(str.maketrans(_SIGNS)).replace("{,}", ",")
    return " ".join(text.split()).strip("*_ ").removesuffix(".").strip("*_ ")


def without_text_commands(text: str) -> str:
    return " ".join(_TEXT.sub(r" \1", _TEXT.sub(r" \1", text)).split())  # one may hold another


def without_unit(tidied: str) -> str:
    """An expression without the words after it. A single letter there is more likely a variable."""
    found = re.fullmatch(r"(.*?(?:[\d})]|\\pi)) ?((?:\\(?:text|mbox|mathrm)\b| [a-zA-Z]{2}).*)", tidied)
    return found[1] if found and is_unit(f" {without_text_commands(found[2])}") else tidied


def read_number(tidied: str) -> Number | None:
    """Read a number that is written out. Return None for what is still to be worked out, such as 3 + 2 or 4!."""
    text = without_text_commands(tidied)
    if text.lower() in _WORDS:
        return Number(Fraction(_WORDS.index(text.lower())), "decimal")
    if repeating := re.fullmatch(r"(-?)(\d*\.(\d*))\\(?:overline|bar) ?\{?(\d+)\}?", text):
        tail = Fraction(int(repeating[4]), (10 ** len(repeating[4]) - 1) * 10 ** len(repeating[3]))
        return Number((Fraction(f"0{repeating[2]}") + tail) * (-1 if repeating[1] else 1), "fraction")
    found = _NUMBER.fullmatch(text)
    if not found or (found["unit"] and not is_unit(found["unit"], is_set_as_text=text != tidied)):
        return None
    factor = (-1 if found["sign"] == "-" else 1) * SCALES.get((found["scale"] or "").lower(), 1)
    percent = bool(found["percent"])
    if top := found["top"] or found["over"]:
        bottom = _exact(found["bottom"] or found["under"])
        if not bottom or (found["whole"] and not 0 < _exact(top) / bottom < 1):
            return None
        value = int(found["whole"] or 0) + _exact(top) / bottom
        return Number(factor * value, "fraction", percent, reduced=value.denominator == abs(bottom) != 1)
    digits = found["decimal"] or found["mantissa"]
    power = found["power"] or found["exponent"]
    value = factor * _exact(digits or "1") * Fraction(10) ** int(_exact(power or "0"))
    return Number(value, "decimal" if not power else "scientific" if digits else "power of ten", percent)


def _exact(digits: str) -> Fraction:
    return Fraction(re.sub("[, ]", "", digits))
