"""The unit after a number. Either side may leave it out, but where both state a known one, they must agree."""

import re

SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# Each group is a unit's symbol, and then its other spellings. Plurals in -s need no entry.
_PREFIXES = {"": "", "kilo": "k", "centi": "c", "milli": "m", "micro": "μ", "nano": "n", "mega": "M", "giga": "G"}
_METRIC = "m meter metre, g gram, L l liter litre, s sec second, J joule, W watt, V volt, N newton, Hz, Pa, Wh, mol"
_OTHERS = (
    "h hr hour, min minute, day, week, month, yr year, am, pm, in inch inches, ft foot feet, yd yard, mi mile, acre, "
    "lb pound £, oz ounce, ton, gal gallon, quart, pint, cup, $ usd dollar, cent, € euro, ¥, ₹, degree, rad radian, "
    "C celsius, F fahrenheit, K kelvin, A, T, Ω, kB KB, MB, GB, th st nd rd"
)
_SYMBOLS = {name: names[0] for names in map(str.split, _OTHERS.split(",")) for name in names} | {
    prefix + name: short + names[0]
    for names in map(str.split, _METRIC.split(","))
    for name in names
    for long, short in _PREFIXES.items()
    for prefix in ((long, short) if len(name) > 2 else (short,))
}
_REWRITES = {
    r"\^ ?\{? ?\\circ ?\}?|\\degree|\bdegrees": " degree ",
    r"mph\b": "mi/h",
    r"kph\b": "km/h",
    r" per ": "/",
    r"\b(?:square|sq\.?) (\w+)|(\w+) squared": r"\1\2^2",
    r"\bcubic (\w+)|(\w+) cubed": r"\1\2^3",
}
_NAME = r"[^\W\d_]+|[€£¥₹]"
_WORDS = re.compile(rf"([/ ]*)({_NAME})(?:[^\W\d_]|[ ./()'-]|\\cdot|\^ ?\{{?-?[123]\}}?|(?<=m)[23])*")
_NO_UNIT = re.compile(  # words that change a value or take it back, and letters that are more likely a product
    r"(?i)\b(?:or|not|is|pi|sqrt|root|factorial|halves|half|(?:third|fourth|fifth|tenth)s|plus|minus|negative|squared"
    rf"|cubed|sin|cos|tan|cot|csc|log|ln|sec \w|{'|'.join(SCALES)}|[xyz]{{2,3}}|abc?)\b|^/ ?[^hs]$"
)
_STATED = re.compile(rf"(?:[\d}})]|\\pi|(?<=illion|degree)|(/)) *(?!in [a-z])({_NAME})(?:\^?\{{?([23])\b)?")
_BASE = re.compile(r"\b(?=[A-F]*\d)[\dA-F]+\)?(?:_\{?| (?:in )?base )(\d+)")


def is_unit(text: str, is_set_as_text: bool = False) -> bool:
    """Whether what follows a number only names what it counts, as "kg", "/hour" and " more apples" do."""
    found = _WORDS.fullmatch(_rewritten(text))
    if not found or _NO_UNIT.search(text):
        return False
    is_word = found[1] and (found[2][1:] or is_set_as_text)
    return bool(is_word or _symbol(found[2]) or found[2] >= "\u3400")  # Chinese sets no space before it


def known_units(text: str) -> set[str]:
    """Return the units after the numbers of a tidied text, and any base: {"km", "/h"} for 5 kilometers per hour."""
    units = {f"base {base}" for base in _BASE.findall(text)}
    if not re.search(r"(?<![a-zA-Z])[a-zA-Z](?:\^\S+?)?(?: ?[-+*\\]| \w\b)", text):  # or its letters are variables
        stated = _STATED.findall(_rewritten(text))
        units |= {(per + _symbol(name) + power).replace("cm3", "mL") for per, name, power in stated if _symbol(name)}
    return units


def currencies(text: str) -> set[str]:
    """Return the currencies whose sign comes before a number. A $ with a partner opens mathematics instead."""
    return {_SYMBOLS[sign.lstrip("\\")] for sign in re.findall(r"(\\\$|^\$(?!.*\$)|[€£¥₹])\d", text)}


def units_differ(one: set[str], other: set[str]) -> bool:
    """Return whether two sets of units conflict. Above the fraction bar and below it, one may only say less."""
    return any(a.startswith("/") == b.startswith("/") for a in one - other for b in other - one)


def _symbol(name: str) -> str:
    return _SYMBOLS.get(name) or _SYMBOLS.get(name.lower().removesuffix("s") if name[2:] else "", "")


def _rewritten(text: str) -> str:
    for pattern, replacement in _REWRITES.items():
        text = re.sub(pattern, replacement, text)
    return text
