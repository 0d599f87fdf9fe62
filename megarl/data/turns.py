"""Where a chat template ends the model's turn."""

from megarl.data.template import Template
from megarl.errors import UsageError

_REPLY = "megarlreply"


def turn_closer(template: Template, next_role: str = "user") -> str:
    """The text that the template writes between a reply and the next message's words, or "" if it has no chats."""
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _REPLY}]
    try:
        text = "" if template.plain else template.render([*chat, {"role": next_role, "content": _REPLY}])
    except UsageError:  # there is no template, or it takes one turn only
        return ""
    return text.partition(_REPLY)[2].partition(_REPLY)[0]


def end_of_turn(template: Template, next_role: str = "user") -> int | None:
    """The control token that closes a reply, if the template closes it with one."""
    closer, added = turn_closer(template, next_role).lstrip(), template.tokenizer.get_added_vocab()
    found = [token for token in added if token.strip() and closer.startswith(token)]
    return added[max(found, key=len)] if found else None
