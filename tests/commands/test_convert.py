import ctypes
import json
import os
import pickle
import shutil

import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import save_file

from megarl.weights.hf_files import SafetensorsWriter
from megarl.weights.layouts import matrix, whole
from megarl.weights.sources import Stored
from tests.support import oracle, tiny
from tests.support.ranks import Ranks, on_ranks
from tests.support.runs import Run, assert_identical, weights


def commands(*calls):
    """Exit codes, output and the growth in peak memory of `megarl` commands, in a fresh process."""

    def run():
        from megarl.cli import main
        from megarl.runtime import device

        # A heap that keeps freed blocks grows by chance, tens of MB at a time. Without it the peak is what was alive.
        libc, mmap_threshold = ctypes.CDLL(None), -3
        libc.mallopt(mmap_threshold, 1 << 17)
        libc.malloc_trim(0)
        device.reset_peak()
        before = device.peak_bytes()
        return [main([str(word) for word in call]) for call in calls], device.peak_bytes() - before

    ranks = Ranks(1, run)
    codes, growth = ranks.results()[0]
    return codes, ranks.output, growth


def round_trip(source, folder):
    codes, output, growth = commands(
        ["import", source, folder / "megatron", "--verify"],
        ["export", folder / "megatron", folder / "back", "--verify"],
    )
    assert codes == [0, 0] and output.count("bit-identical") == 2, output
    return folder / "back", growth


@pytest.mark.parametrize("family", tiny.VARIANTS)
def test_there_and_back(model, tmp_path, family):
    back, _ = round_trip(model(family), tmp_path)
    assert_identical(weights(back), weights(model(family)))
    small = {path.name: path.read_bytes() for path in model(family).iterdir() if path.suffix != ".safetensors"}
    assert "chat_template.jinja" in small and {name: (back / name).read_bytes() for name in small} == small


@pytest.mark.slow
def test_a_real_model(tmp_path):
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    back, _ = round_trip(name, tmp_path)
    assert_identical(weights(back), weights(snapshot_download(name, allow_patterns="model.safetensors")))


@pytest.mark.slow
def test_memory_follows_the_largest_tensor(tmp_path):
    growth = {}
    for layers in (3, 30):
        source = tiny.save(
            tmp_path / str(layers), "qwen2", num_hidden_layers=layers, hidden_size=512, intermediate_size=2048
        )
        growth[layers] = round_trip(source, source)[1]
    print("growth in peak memory, MB:", {layers: size >> 20 for layers, size in growth.items()})
    assert (source / "model.safetensors").stat().st_size > 350e6 and growth[30] < growth[3] + 30e6


def without_weights(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_stacked_experts(model, tmp_path, family):
    source = without_weights(model(family), tmp_path / "stacked")
    save_file(oracle.load(model(family)).state_dict(), source / "model.safetensors")
    assert any(key.endswith("gate_up_proj") for key in weights(source))
    assert_identical(weights(round_trip(source, tmp_path)[0]), weights(model(family)))


def test_bin_files_and_sentencepiece(model, tmp_path):
    source = without_weights(model(), tmp_path / "old")
    torch.save(oracle.load(model()).state_dict(), source / "pytorch_model.bin")  # with the tied head stored twice
    (source / "tokenizer.json").unlink()
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    with (source / "tokenizer.model").open("wb") as file:
        text = iter(["the quick brown fox jumps over the lazy dog"] * 5)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=text, model_writer=file, vocab_size=40, model_type="bpe"
        )
    back, _ = round_trip(source, tmp_path)
    assert_identical(weights(back), weights(model()))
    before, after = (transformers.AutoTokenizer.from_pretrained(path).encode("the fox") for path in (source, back))
    assert before == after and len(set(after)) > 2


def test_refusals_leave_nothing_behind(model, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    state = oracle.load(model()).state_dict()
    cases = {
        "It was not run": {"weight": Trap()},
        "stores a different lm_head": state | {"lm_head.weight": torch.zeros(131, 48)},
        "lacks model.norm.weight": {key: value for key, value in state.items() if key != "model.norm.weight"},
        "has no place for model.extra": state | {"model.extra": torch.zeros(1)},
    }
    for number, contents in enumerate(cases.values()):
        torch.save(
            contents, without_weights(model(), tmp_path / str(number)) / "pytorch_model.bin", pickle_module=pickle
        )
    calls = [["import", tmp_path / str(number), tmp_path / "new"] for number in range(len(cases))]
    codes, output, _ = commands(*calls, ["import", model(), tmp_path / "0"], ["export", model(), tmp_path / "new"])
    assert set(codes) == {2} and "Traceback" not in output
    assert all(message in output for message in [*cases, "is not empty", "is not a converted model"])
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "2", "3"]


def test_a_converted_model_trains_and_opens_in_megatron(job, model, tmp_path):
    round_trip(model("qwen2"), tmp_path)
    runs = [
        Run(2, job(f"run{n}", model=str(m), tp=2, steps=1))
        for n, m in enumerate([model("qwen2"), tmp_path / "megatron"])
    ]
    assert_identical(*(weights(run.path / "hf") for run in runs))
    key = "model.layers.1.mlp.down_proj.weight"

    def load_a_third():
        from megatron.core import dist_checkpointing

        from megarl.runtime import world

        shard = dist_checkpointing.ShardedTensor.from_rank_offsets(
            f"policy/{key}", torch.zeros(16, 64), (0, world.rank(), 3)
        )
        return dist_checkpointing.load({"w": shard}, str(runs[0].path / "checkpoints" / "step_000001"))["w"]

    assert torch.equal(torch.cat(on_ranks(3, load_a_third)), weights(runs[0].path / "hf")[key])


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_exporting_a_run(job, tmp_path, lora_rank):
    run = Run(2, job(algo="ppo", pp=2, lora_rank=lora_rank, critic_lr=1e-2))
    calls = [["export", run.path, tmp_path / role, "--role", role, "--verify"] for role in ("policy", "critic")]
    codes, output, _ = commands(*calls, ["export", run.path, tmp_path / "adapter", "--adapter", "--verify"])
    assert codes == [0, 0, 0 if lora_rank else 2], output
    oracle.assert_close(weights(tmp_path / "policy"), weights(run.path / "hf"), 1e-6 if lora_rank else 0)
    critic, found = transformers.AutoModelForTokenClassification.from_pretrained(
        tmp_path / "critic", output_loading_info=True
    )
    assert not any(found.values()) and torch.equal(critic.score.weight, run.stored(2)["critic/score.weight"])
    if lora_rank:
        assert_identical(weights(tmp_path / "adapter"), weights(run.path / "adapter"))


def test_sharded_files_and_their_index_agree(model, tmp_path):
    source, folder = weights(model("qwen2")), without_weights(model("qwen2"), tmp_path / "sharded")
    writer = SafetensorsWriter(
        folder, {key: Stored(tuple(t.shape), t.dtype) for key, t in source.items()}, limit=100_000
    )
    writer.create()
    writer.write((whole(key, tensor.shape), matrix(tensor)) for key, tensor in source.items())
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() == source.keys() and len(set(index.values())) > 3
    assert_identical(oracle.tensors(oracle.load(folder)), source)
    assert_identical(weights(round_trip(folder, tmp_path)[0]), source)


def test_a_header_that_leaves_the_tensors_unaligned(model, tmp_path):
    """Early safetensors releases did not pad it."""
    stored, folder = (model() / "model.safetensors").read_bytes(), without_weights(model(), tmp_path / "early")
    end = 8 + int.from_bytes(stored[:8], "little")
    (folder / "model.safetensors").write_bytes((end - 7).to_bytes(8, "little") + stored[8:end] + b" " + stored[end:])
    assert_identical(weights(round_trip(folder, tmp_path)[0]), weights(model()))
