"""A tiny model that calls tools: some of its tokens are whole calls, and many end a turn."""

import json

from tests.support import tiny

TEMPLATE = (
    "{{ bos_token }}{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def save(folder, calls, family="llama", ends=12, **changes):
    tiny.save(folder, family, max_position_embeddings=1024, **changes)
    tokenizer = tiny.tokenizer(TEMPLATE)
    tokenizer.add_tokens(calls)
    tokenizer.add_tokens([f"<end{number}>" for number in range(ends)], special_tokens=True)
    tokenizer.save_pretrained(folder)
    end_tokens = [2, 3, *range(len(tokenizer) - ends, len(tokenizer))]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end_tokens}))
    return folder
