"""What the tests of supervised examples and pairs share."""

import re
from functools import cache
from importlib.resources import files
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from megarl.config.data import DataSettings, data_sources
from megarl.data.chat_template import Template
from megarl.data.example_set import ExampleSet
from megarl.errors import UsageError

TEMPLATES = files("trl") / "chat_templates"
# The tokens that the real models' generation configs end a turn with.
ENDS = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"]
ENDS += ["<｜end▁of▁sentence｜>", "<|END_OF_TURN_TOKEN|>", "<|return|>", "<|call|>", "<|eot|>", "</assistant>"]
ENDS += ["<|content_model_end_sampling|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CONTROL = re.compile(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>")


class OneRank:
    rank = 0
    size = 1

    def run_on_first(self, work):
        return work()

    def raise_problems(self, problems):
        if problems:
            raise UsageError(*problems)


def user(text, **more):
    return {"role": "user", "content": text} | more


def assistant(text, **more):
    return {"role": "assistant", "content": text} | more


def source(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


@cache
def _bpe():
    """Byte-level BPE that joins a space to the next word and merges runs of white space, as the real ones do."""
    core = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r"[^\r\n\w]?\p{L}+|\p{N}| ?[^\s\w]+[\r\n]*|\s*[\r\n]+|\s+"), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    core.train_from_iterator([source("qwen3"), "a\n\nb The sky is blue, not green." * 99], trainer)
    return core.to_str()


def tokenizer_of(name, adds_bos=False):
    """A tokenizer with the template of this name, or none, whose control tokens are those that the template writes."""
    text = source(name) if name else ""
    core = Tokenizer.from_str(_bpe())
    core.add_special_tokens(
        ["<s>", "</s>", "<pad>", *sorted({*CONTROL.findall(text), *(e for e in ENDS if e in text)})]
    )
    core.add_tokens(TAGS)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", core.token_to_id("<s>"))])
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=text or None, **names)


def examples_of(data, tokenizer, method="sft", max_tokens=4096, folder=None, ranks=None, images=None, **given):
    """The tokenized set. Without a `folder` for its cache, a list of the examples."""
    if not folder:
        with TemporaryDirectory() as scratch:
            return list(examples_of(data, tokenizer, method, max_tokens, Path(scratch), ranks, images, **given))
    settings = DataSettings(**given)
    dataset = ExampleSet(data_sources(data, "--data"), "train", "--data", settings, method, max_tokens)
    template = Template(settings, tokenizer)
    template.image_processor = images
    ends = [number for text, number in tokenizer.get_added_vocab().items() if text in (*ENDS, "</s>")]
    return dataset.tokenized(
        dataset.validate(),
        template,
        len(tokenizer),
        folder,
        ranks or OneRank(),
        end_tokens=ends,
        pad_token=tokenizer.pad_token_id,
    )


def turns_of(example):
    """Each run of targets, as the ids before it and its own."""
    found = []
    for datum in example.sequences:
        ids = datum.ids.tolist()
        for is_target, places in groupby(range(len(ids)), key=datum.loss_mask.__getitem__):
            run = list(places)
            found += [(ids[: run[0]], ids[run[0] : run[-1] + 1])] if is_target else []
    return sorted(found, key=lambda turn: len(turn[0]))


def shown(example, tokenizer):
    """Each sequence's text, with its targets in braces."""
    texts = []
    for datum in example.sequences:
        runs = groupby(zip(datum.ids.tolist(), datum.loss_mask, strict=True), key=lambda token: token[1])
        parts = ((on, tokenizer.decode([token for token, _ in run])) for on, run in runs)
        texts.append("".join(f"{{{text}}}" if on else text for on, text in parts))
    return texts
