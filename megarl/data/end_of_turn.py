"""Where a chat template ends the model's turn."""

from os.path import commonprefix
from typing import Any

from megarl.data.chat_template import Template
from megarl.errors import UsageError
from megarl.families import harmony, thought_channel

_REPLY = "megarlreply"
_SPARE_TOKENS = 8  # for white space before a closing text


def turn_separator(template: Template, next_role: str = "user") -> str:
    """The text that the template writes between a reply and the next message's words, or "" if it has no chats."""
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _REPLY}]
    try:
        text = "" if template.plain else template.render([*chat, {"role": next_role, "content": _REPLY}])
    except UsageError:  # there is no template, or it takes one turn only
        return ""
    return text.partition(_REPLY)[2].partition(_REPLY)[0]


def end_of_turn(template: Template, next_role: str = "user") -> int | None:
    """The control token that closes a reply, if the template closes it with one."""
    closer = turn_separator(template, next_role).lstrip()
    if next_role == "tool" and thought_channel.is_written_by(template.source):  # it shows a result only after a call
        closer = thought_channel.RESULT
    added = template.tokenizer.get_added_vocab()
    found = [token for token in added if token.strip() and closer.startswith(token)]
    return added[max(found, key=len)] if found else None


def stopping_tokens(template: Template, next_roles: tuple[str, ...]) -> set[int]:
    """Returns the tokens at which the model must stop, so that a message of one of these roles can follow."""
    if template.is_harmony:  # the token that closes an earlier reply also closes thinking
        tokens = [template.tokenizer.get_added_vocab().get(text) for text in harmony.TURN_ENDS]
    else:
        tokens = [end_of_turn(template, role) for role in next_roles]
    return {token for token in tokens if token is not None}


def closing_text(template: Template) -> str:
    """The text that stops a reply where --chat-template closes one with no control token, and otherwise ""."""
    if not template.custom or end_of_turn(template) is not None:
        return ""
    between = turn_separator(template).strip()
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _REPLY}]
    try:
        text = template.tokenizer.apply_chat_template(
            chat, chat_template=template.custom, tokenize=False, **template.variables
        )
    except Exception:  # a template can raise anything
        return between
    # A template that writes nothing after the last reply ends each by opening the next message.
    closing = text.partition(_REPLY)[2].strip()
    return closing if closing and (not between or between.startswith(closing)) else between


def after_closing(ids: list[int], closing: str, reply: str, tokenizer: Any) -> list[int]:
    """`ids` are what the template writes after a reply. Returns them less the `closing` that the reply has itself."""
    if not closing or closing not in reply:
        return ids
    for count in range(1, min(len(ids), len(closing.encode()) + _SPARE_TOKENS) + 1):
        _, found, rest = tokenizer.decode(ids[:count]).partition(closing)
        if found:  # on either side, the token that completes it may run on
            rest = rest.removeprefix(commonprefix([rest, reply.partition(closing)[2]]))  # noqa: RUF071 (not paths)
            return tokenizer.encode(rest, add_special_tokens=False) + ids[count:]
    return ids
