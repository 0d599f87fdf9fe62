"""Credentials in settings are used, but never stored, shown or compared. A placeholder takes their place."""

import base64
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, quote_plus, unquote, unquote_plus
from urllib.request import getproxies

from megarl import console
from megarl.config.fields import flag
from megarl.config.tasks import Task, in_task
from megarl.errors import RunError, UsageError

HIDDEN = "<hidden>"
# The settings that can hold one. Free text, such as a system prompt, is left as it is.
SETTINGS_WITH_CREDENTIALS = (
    *("reward", "reward_kwargs", "agent_command"),
    *("engine_options", "sampling_options", "chat_template_kwargs"),
)
# A shorter value turns up in other text by chance, so it is hidden only in its own place.
MIN_SOUGHT_CHARACTERS = 4

# Not urllib.parse: it finds no password that holds a / or a #, and raises on one with a [. Messages quote those too.
_ADDRESS = re.compile(r"(?P<scheme>[a-zA-Z][\w+.-]{0,30}://)(?P<rest>[^\s\"]+)")
_USER = re.compile(r"[^/?#]*(?=@)|[^/?#:@]*:(?!\d*(?:[/?#]|$))[^@]*(?=@)")  # the second has a / in its password
_PARAMETER = re.compile(r"(?<=[?&#])(?:(?P<name>[^=&#]*)=)?(?P<value>[^&#]*[^&#'),\]])")
_PLAIN_VALUE = re.compile(r"[a-z]{1,12}|True|False|-?\d{1,5}(?:\.\d{1,5})?|v\d{1,2}|\d{4}-\d\d-\d\d(?:-preview)?")
_KNOWN_SHAPE = re.compile(r"\b(?:Bearer|Basic) [\w.~+/=-]{8,}|\b(?:sk-|hf_(?=[a-zA-Z0-9]{20})|ghp_)[\w-]{16,}")
_PAIR = re.compile(r"""(?P<name>[\w-]{1,64})(?P<between>["']?\s*[:=]\s*(?P<quote>["']))(?P<value>(?:(?!\3).)+)""")
# NAME=value, --name value or Name: value, unless the shell fills the value in. A list's words are joined by NUL.
_COMMAND_VALUE = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]+=|[\w-]+: +|--[\w-]+[\s\0]+)(?P<quote>["']?)(?![$`-])"""
    r"""(?P<value>(?<=')[^'\0]+|(?<=")[^"\0]+|(?<!["'])[^\s\0;&|"']+)"""
)
_SECRET_WORD = re.compile(
    r"(?:^|_)(?:\w*(?:token|key|secret|password)|passwd|passphrase|pass|pwd|auth|authorization|credential|cookie|bearer"
    r"|jwt|sig|signature|session|sas)(?:_id|_value|_header|_\d+)?$|(?:api_?key|secret|credential|(?:auth|access|api)_token)s$"
)
_ORDINARY_NAME = re.compile(
    r"(?:^|_)(?:(?:[be]os|eo[dmt]|pad|unk|sep|cls|mask|stop|start|end|open|close|think|thinking|answer|image|special)_token"
    r"|(?:answer|input|output|label|prompt|response|question|solution|reward|score|sort|data|column|fn|metric)_key"
    r"|\w*token_id)$"
)

Replace = Callable[[str], str]


def stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings with a placeholder for each credential, to be written down or shown."""
    return _in_settings(settings, lambda _: HIDDEN)


def comparable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings without credentials, so that neither their values nor having any counts as a change."""
    plain = stored(settings)
    changed = {name: _dropped(plain[name]) for name in SETTINGS_WITH_CREDENTIALS if name in plain}
    return plain | changed | ({"tasks": list(map(comparable, plain["tasks"]))} if "tasks" in plain else {})


def secrets_in(settings: Mapping[str, Any]) -> set[str]:
    """Returns the credentials themselves, in each form in which they might be repeated."""
    found: set[str] = set()

    def note(secret: str) -> str:
        parts = {secret, secret.partition(":")[2], secret.partition(" ")[2]}  # user:password, Bearer token
        decoded = {form for part in parts for form in (part, unquote(part), unquote_plus(part))}
        found.update(form for text in decoded if len(text) >= MIN_SOUGHT_CHARACTERS for form in _encodings(text))
        return secret

    _in_settings(settings, note)
    return found


def censor_for(settings: Mapping[str, Any]) -> Replace:
    """Returns a function that hides each credential of these settings, or of a proxy, in a text."""
    proxies = [proxy if "://" in proxy else f"http://{proxy}" for proxy in getproxies().values()]
    secrets = sorted(secrets_in(settings) | secrets_in({"reward": proxies}), key=len, reverse=True)

    def censor(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, HIDDEN)
        return text

    return censor


@contextmanager
def hiding_credentials(settings: Mapping[str, Any]) -> Iterator[None]:
    """Hides these settings' credentials in whatever is printed or raised inside the block."""
    censor = censor_for(settings)
    with console.censoring(censor):
        try:
            yield
        except UsageError as error:
            raise UsageError(*(shown(censor(problem)) for problem in error.problems)) from None
        except RunError as error:
            error.args = (censor(str(error)),)
            raise


def shown(message: str) -> str:
    """Hides the credentials in a message that may quote settings, even ones that could not be read."""

    def hide_pair(pair: re.Match[str]) -> str:
        return pair["name"] + pair["between"] + HIDDEN if _is_secret(pair["name"]) else pair[0]

    return _in_text(_PAIR.sub(hide_pair, message), lambda _: HIDDEN)


def placeholder_problems(settings: Mapping[str, Any]) -> list[str]:
    """Returns a problem for each setting with a placeholder, as when a run's config.yaml is the recipe."""
    problems = [
        f"{flag(name)} has {HIDDEN} where a credential was, because a run never stores one. "
        f"Give {flag(name)} again, with the real value."
        for name in SETTINGS_WITH_CREDENTIALS
        if HIDDEN in repr(settings.get(name))
    ]
    for task in settings.get("tasks", ()):
        problems += in_task(task.name, placeholder_problems(task.settings))
    return problems


def _encodings(secret: str) -> set[str]:
    """A secret as it is, and as an address, JSON, Python's repr and HTTP's basic authentication write it."""
    if HIDDEN in secret:
        return set()
    raw = secret.encode(errors="replace")
    in_json = json.dumps(secret)[1:-1]
    forms = {secret, quote(raw), quote(raw, safe=""), quote_plus(raw), repr(secret)[1:-1]}
    forms |= {in_json, in_json.replace("/", r"\/"), json.dumps(secret, ensure_ascii=False)[1:-1]}
    pairs = (raw, raw + b":", secret.encode("latin-1", errors="replace"))  # a user's name may come with no password
    return forms | {base64.b64encode(pair).decode().rstrip("=") for pair in pairs}


def _is_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    return bool(_SECRET_WORD.search(words)) and not _ORDINARY_NAME.search(words)


def _in_settings(settings: Mapping[str, Any], replace: Replace) -> dict[str, Any]:
    changed = {name: _in_value(settings[name], replace) for name in SETTINGS_WITH_CREDENTIALS if name in settings}
    if isinstance(
        by_reward := settings.get("reward_kwargs"), Mapping
    ):  # a reward's own name does not mark a credential
        changed["reward_kwargs"] = {
            name: _in_value(given, replace, _is_secret(str(name)) and not isinstance(given, Mapping))
            for name, given in by_reward.items()
        }
    if isinstance(command := changed.get("agent_command"), str):
        changed["agent_command"] = _in_command(command, replace)
    elif isinstance(command, list) and command:
        changed["agent_command"] = _in_command("\0".join(map(str, command)), replace).split("\0")
    if isinstance(tasks := settings.get("tasks"), list):
        own = (task.settings if isinstance(task, Task) else task for task in tasks)
        changed["tasks"] = [_in_settings(task, replace) for task in own if isinstance(task, Mapping)]
    return dict(settings) | changed


def _in_command(command: str, replace: Replace) -> str:
    parts = []
    done = 0
    while found := _COMMAND_VALUE.search(command, done):
        parts.append(command[done : found.start("value")])
        done = found.start("value")  # another name's value may hold a pair, as in --env TOKEN=a
        if _is_secret(found["name"].strip("-=:\0 \t\n")):
            parts.append(replace(found["value"]))
            done = found.end()
    return "".join(parts) + command[done:]


def _in_value(value: Any, replace: Replace, secret: bool = False) -> Any:
    if isinstance(value, Mapping):
        return {name: _in_value(one, replace, secret or _is_secret(str(name))) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return [_in_value(one, replace, secret) for one in value]
    if secret and value and isinstance(value, str | bytes | int) and not isinstance(value, bool):
        return replace(str(value))
    return _in_text(value, replace) if isinstance(value, str) else value


def _in_text(text: str, replace: Replace) -> str:
    def in_parameter(parameter: re.Match[str]) -> str:
        """Servers call a token anything, so only a plainly harmless parameter is kept."""
        name = parameter["name"]
        value = parameter["value"]
        if name and not _is_secret(name) and name != "code" and len(name) > 1 and _PLAIN_VALUE.fullmatch(value):
            return parameter[0]
        return replace(value) if name is None else f"{name}={replace(value)}"

    def in_address(address: re.Match[str]) -> str:
        rest = address["rest"]
        user = _USER.match(address["rest"])
        front = replace(user[0]) if user else ""
        return address["scheme"] + front + _PARAMETER.sub(in_parameter, rest[user.end() if user else 0 :])

    return _KNOWN_SHAPE.sub(lambda found: replace(found[0]), _ADDRESS.sub(in_address, text))


def _dropped(value: Any) -> Any:
    if isinstance(value, Mapping):
        kept = {name: _dropped(one) for name, one in value.items()}
        return {name: one for name, one in kept.items() if one not in (HIDDEN, {}) and (one != [] or value[name] == [])}
    if isinstance(value, list):
        return [_dropped(one) for one in value if one != HIDDEN]
    if isinstance(value, str) and HIDDEN in value and value != HIDDEN:
        address, _, query = value.replace(f"{HIDDEN}@", "").partition("?")
        parameters = "&".join(parameter for parameter in query.split("&") if HIDDEN not in parameter)
        return f"{address}?{parameters}" if parameters else address
    return value
