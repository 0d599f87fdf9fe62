"""Kimi's and Moonlight's tokenizer, against tiktoken itself."""

import base64
import json
import shutil

import pytest
import tiktoken
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from megarl.errors import UsageError
from megarl.weights.model_files import ModelFiles
from tests.support import tiny
from tests.support.runs import Run

# As their models publish it.
PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ALPHABET = "aAsS' \n1.中あ\u0301"
BYTES = sorted(set(ALPHABET.encode()))
# Any two of its bytes merge, so a piece that ends in the wrong place gives other ids.
TOKENS = [bytes([byte]) for byte in range(256)] + [bytes([first, second]) for first in BYTES for second in BYTES]
RANKS = {token: rank for rank, token in enumerate([*TOKENS, "中".encode(), b"aaa", b"a's"])}
NAMED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 11: "<think>", 254: "[UNK]", 255: "[PAD]"}
SPECIAL = {NAMED.get(n, f"<|reserved_token_{len(RANKS) + n}|>"): len(RANKS) + n for n in range(256)}
ENCODING = tiktoken.Encoding("test", pat_str=PATTERN, mergeable_ranks=RANKS, special_tokens=SPECIAL)


@pytest.fixture(scope="module")
def shipped(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipped") / "model"
    source = model("deepseek_v3", vocab_size=len(RANKS) + 256)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("tokenizer*", "chat_template*", "generation*"))
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in RANKS.items())
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('the code was run')")
    added = {SPECIAL[text]: {"content": text, "special": text != "<think>"} for text in NAMED.values()}
    config = {"added_tokens_decoder": added, "additional_special_tokens": ["<|im_end|>"]}
    config |= {f"{name}_token": f"[{name.upper()}]" for name in ("bos", "eos", "pad", "unk")}
    config |= {"tokenizer_class": "TikTokenTokenizer", "chat_template": tiny.TEMPLATE}
    config |= {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "kimi_k2"}
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "tokenization_kimi.Config"}}))
    return folder


@pytest.fixture(scope="module")
def tokenizer(shipped):
    return ModelFiles.find(str(shipped)).tokenizer


@given(st.lists(st.text(ALPHABET) | st.sampled_from(sorted(SPECIAL)[:3] + list(NAMED.values()))).map("".join))
@example("aA中中a's 1111\n\n aあ中")
def test_the_ids_are_tiktokens(tokenizer, text):
    ids = tokenizer.encode(text)
    assert ids == ENCODING.encode(text, allowed_special="all") and tokenizer.decode(ids) == text


def test_only_the_tokens_that_its_config_calls_special_are_skipped(tokenizer):
    assert tokenizer.decode(tokenizer.encode("[BOS]<think>a<|im_end|>"), skip_special_tokens=True) == "<think>a"
    assert (tokenizer.eos_token_id, len(tokenizer)) == (SPECIAL["[EOS]"], ENCODING.n_vocab)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_broken_file_is_refused(shipped, tmp_path, content):
    folder = shutil.copytree(shipped, tmp_path / "model")
    (folder / "tiktoken.model").write_bytes(content)
    with pytest.raises(UsageError, match="cannot load its tokenizer"):
        _ = ModelFiles.find(str(folder)).tokenizer


@pytest.mark.slow
def test_a_run_stops_on_text_and_its_export_needs_no_code(job, shipped):
    run = Run(1, job(model=str(shipped), steps=1, stop=["a"], max_new_tokens=40))
    ends = ModelFiles.find(str(shipped)).end_tokens
    stopped = [ids for sample in run.rollouts(1) if len(ids := sample["response_ids"]) < 40 and ids[-1] not in ends]
    assert stopped and all("a" in ENCODING.decode(ids) for ids in stopped)
    exported = transformers.AutoTokenizer.from_pretrained(run.path / "hf", trust_remote_code=False)
    assert exported.encode(ALPHABET + "[EOS]") == ENCODING.encode(ALPHABET + "[EOS]", allowed_special="all")
    assert exported.chat_template == tiny.TEMPLATE
