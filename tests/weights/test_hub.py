"""Models, adapters and data from a hub on the loopback, with caches that other programs have partly filled."""

import json
import shutil

import huggingface_hub
import peft
import pytest
import transformers

from megarl.config.data import DataSettings
from megarl.config.models import ModelSettings
from megarl.data.row_checks import RawDataset
from megarl.errors import UsageError
from megarl.startup.stored_run_migration import migrate_model
from megarl.weights.assets import adapter_config
from megarl.weights.model_files import ModelFiles
from megarl.weights.sources import read_whole
from tests.support import oracle, tiny, vision
from tests.support.hub import local_hub
from tests.weights.test_model_folders import adapt

NAME = "someone/tiny"
OUTAGES = [429, 503, "silent"]


@pytest.fixture
def hub(tmp_path):
    with local_hub(tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def folder(model, tmp_path):
    """As Meta's and Mistral's repositories are, with their own formats beside Hugging Face's."""
    folder = shutil.copytree(model(), tmp_path / "repository")
    for name in ("original/tokenizer.model", "model_fp8/model.safetensors", "tokenizer.model.v3"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    return folder


def go_down(hub, outage, monkeypatch):
    hub.outage = outage
    if outage == "silent":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.1)


def tensors(files):
    source = files.weights()
    return {key: read_whole(source, key) for key in source.tensors}


def test_a_snapshot_that_a_tokenizer_left_is_completed_once(hub, folder):
    hub.push(NAME, folder)
    transformers.AutoTokenizer.from_pretrained(NAME)
    files = ModelFiles.find(NAME)
    assert files.end_tokens == [2, 3]
    oracle.assert_close(tensors(files), oracle.tensors(oracle.load(folder)), 1e-9)
    assert not [path for path in hub.requests if "original/" in path or "model_fp8/" in path]
    hub.requests.clear()
    assert ModelFiles.find(NAME).weights().tensors and not hub.requests


def test_a_snapshot_is_completed_at_its_own_commit(hub, folder):
    hub.push(NAME, folder)
    for file in ("config.json", "tokenizer.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, file)
    (folder / "generation_config.json").write_text('{"eos_token_id": 9}')
    hub.push(NAME, folder)
    files = ModelFiles.find(NAME)
    assert files.end_tokens == [2, 3] and files.tokenizer.chat_template == tiny.TEMPLATE


def test_a_snapshot_without_its_processor_is_completed(hub, tmp_path):
    hub.push(NAME, vision.save(tmp_path / "vision_model", "idefics3"))
    transformers.AutoTokenizer.from_pretrained(NAME)
    transformers.GenerationConfig.from_pretrained(NAME)
    assert ModelFiles.find(NAME).has_processor


@pytest.mark.parametrize("outage", OUTAGES)
def test_a_cache_that_lacks_only_other_formats_serves_in_an_outage(hub, folder, monkeypatch, outage):
    hub.push(NAME, folder)
    huggingface_hub.snapshot_download(NAME, ignore_patterns=["original/*", "model_fp8/*", "*.v3"])
    go_down(hub, outage, monkeypatch)
    files = ModelFiles.find(NAME)
    assert files.end_tokens == [2, 3] and "model.norm.weight" in files.weights().tensors


@pytest.mark.parametrize("listed", [True, False])
def test_a_partial_snapshot_is_refused_in_an_outage(hub, folder, listed):
    hub.push(NAME, folder)
    if listed:
        huggingface_hub.snapshot_download(NAME, ignore_patterns="generation_config.json")
    else:
        transformers.AutoTokenizer.from_pretrained(NAME)
    hub.outage = 503
    with pytest.raises(UsageError, match=f"lacks generation_config.json.*hf download {NAME}"):
        ModelFiles.find(NAME)


def test_a_model_with_no_generation_config_serves_from_a_cache_with_no_listing(hub, folder, capsys):
    (folder / "generation_config.json").unlink()
    hub.push(NAME, folder)
    transformers.AutoTokenizer.from_pretrained(NAME)
    huggingface_hub.hf_hub_download(NAME, "model.safetensors")
    hub.outage = 503
    assert ModelFiles.find(NAME).end_tokens == [2] and "generation_config.json" in capsys.readouterr().err


@pytest.mark.parametrize("beside", [[], ["config.json"], ["config.json", "model.safetensors", "tokenizer.json"]])
def test_an_adapter_is_merged_into_the_revision_that_it_names(hub, model, tmp_path, beside):
    hub.push(NAME, model(), tag="first")
    hub.push(NAME, model(seed=1))
    adapted = adapt(model(), tmp_path / "a", peft.LoraConfig(r=2, target_modules=["up_proj"]))
    path = tmp_path / "a" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": NAME, "revision": "first"}))
    for file in beside:
        shutil.copy(model() / file, tmp_path / "a")
    hub.push("someone/adapter", tmp_path / "a")
    huggingface_hub.hf_hub_download("someone/adapter", "adapter_config.json")
    wanted = oracle.tensors(adapted.merge_and_unload())
    for name in ("someone/adapter", str(tmp_path / "a")):
        oracle.assert_close(tensors(ModelFiles.find(name)), wanted, 1e-6)
    assert any(path.startswith(f"/{NAME}/") for path in hub.requests) == ("model.safetensors" not in beside)


def test_a_run_that_began_on_the_newest_base_keeps_it(hub, model, tmp_path):
    """Release 0.1.0 ignored the revision."""
    hub.push(NAME, model(), tag="first")
    hub.push(NAME, model(seed=1))
    adapt(model(), tmp_path / "a", peft.LoraConfig(r=2, target_modules=["up_proj"]))
    path, fingerprints = tmp_path / "a" / "adapter_config.json", []
    for revision in (None, "first"):
        changes = {"base_model_name_or_path": NAME, "revision": revision}
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        fingerprints.append((files := ModelFiles.find(str(tmp_path / "a"))).fingerprint())
    assert len(set(fingerprints)) == 2
    assert [migrate_model(files, one).fingerprint() for one in fingerprints] == fingerprints


def test_a_runs_adapter_names_the_commit_that_it_was_trained_on(hub, model):
    commit = hub.push(NAME, model())
    files = ModelFiles.find(NAME)
    config = adapter_config(files, files.architecture.with_lora(ModelSettings(lora_rank=2)))
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, commit)


@pytest.mark.parametrize("outage", OUTAGES)
def test_cached_data_serves_in_an_outage(hub, tmp_path, monkeypatch, outage):
    def answers():
        return [row.answer for _, row in RawDataset(["someone/sums"], "train", "--data", DataSettings()).rows()]

    (tmp_path / "data").mkdir()
    for wanted in ([1, "2"], [1, "2", 3.5]):  # while the hub answers, its newest rows are read
        tiny.write_rows(tmp_path / "data" / "train.jsonl", [{"question": "q", "answer": one} for one in wanted])
        hub.push("someone/sums", tmp_path / "data")
        assert answers() == wanted
    go_down(hub, outage, monkeypatch)
    assert answers() == wanted
