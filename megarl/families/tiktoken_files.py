"""Kimi's and Moonlight's tokenizer, which ships as a tiktoken.model and a class of their own. That class is not run."""

import base64
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

VOCABULARY = "tiktoken.model"
_CONFIG = "tokenizer_config.json"
_RESERVED_IDS = 256  # after the vocabulary's. The config names some of them
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# What is merged as one piece. Only their class has this, and Transformers would split the text as for GPT-4.
_PIECES = (
    r"[\p{Han}]+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def needs_conversion(folder: Path) -> bool:
    if (folder / "tokenizer.json").exists() or not all((folder / name).exists() for name in (VOCABULARY, _CONFIG)):
        return False
    return json.loads((folder / _CONFIG).read_bytes()).get("tokenizer_class") == "TikTokenTokenizer"


@cache
def converted(folder: Path) -> tempfile.TemporaryDirectory[str]:
    """Returns a folder with the same tokenizer as a tokenizer.json. It lasts as long as this process."""
    from tokenizers import AddedToken
    from transformers.convert_slow_tokenizer import TikTokenConverter

    lines = filter(None, map(bytes.split, (folder / VOCABULARY).read_bytes().splitlines()))
    ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    if len(ranks) < 256 or sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError(f"its {VOCABULARY} is incomplete")

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            """Returns the ranks. tiktoken's reader keeps a copy by path, and would miss a change of the file."""
            return ranks

    tokenizer = Converter(pattern="|".join(_PIECES)).converted()
    config = json.loads((folder / _CONFIG).read_bytes())
    named = {int(number): token for number, token in config.get("added_tokens_decoder", {}).items()}
    for number in range(len(ranks), max(len(ranks) + _RESERVED_IDS, max(named, default=0) + 1)):
        token = named.get(number, {"content": f"<|reserved_token_{number}|>"})
        tokenizer.add_tokens([AddedToken(token["content"], special=token.get("special", True), normalized=False)])
        if tokenizer.token_to_id(token["content"]) != number:
            raise ValueError(f"its {_CONFIG} gives {token['content']} a second id, {number}")
    config.pop("auto_map", None)
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    scratch = tempfile.TemporaryDirectory(prefix="megarl-tokenizer-")
    target = Path(scratch.name)
    tokenizer.save(str(target / "tokenizer.json"))
    (target / _CONFIG).write_text(json.dumps(config, indent=2))
    for file in (folder / VOCABULARY, *folder.glob("chat_template.*")):
        shutil.copyfile(file, target / file.name)
    return scratch
