"""What release 0.1.0 stored opens as it was meant. Whole runs of it resume in tests/run/test_resume.py."""

import hashlib
import shutil

import datasets
import peft
import pytest
import torch

from megarl.checkpoint.manifest import Manifest, Progress
from megarl.checkpoint.run_folder import RunFolder
from megarl.config.data import DataSettings
from megarl.config.loading import load_config
from megarl.config.root_config import Config
from megarl.data.row_checks import RawDataset
from megarl.errors import UsageError
from megarl.startup import stored_run_migration
from megarl.startup.resume_checks import check_continues
from megarl.weights.model_files import ModelFiles
from megarl.weights.sources import read_whole
from tests.support import tiny
from tests.support.ranks import ROOT
from tests.weights.test_model_folders import adapt

RUN = ROOT / "tests" / "fixtures" / "format_1" / "run"
CHECKPOINT = RUN / "checkpoints" / "step_000001"


def resumed(fingerprints=None, **flags):
    """Returns the migrated manifest of the stored run, once it has accepted these flags."""
    config, problems = load_config({"config": RUN / "config.yaml"} | flags)
    assert not problems
    stored = Manifest.read(CHECKPOINT)
    manifest = stored_run_migration.migrate_manifest(stored, config)
    assert check_continues(config, stored.fingerprints | (fingerprints or {}), manifest) == []
    return manifest


def test_a_manifest_gets_every_setting_and_keeps_its_own():
    stored, manifest = Manifest.read(CHECKPOINT), resumed()
    assert manifest.settings.keys() == Config().plain().keys() > stored.settings.keys()
    assert all(manifest.settings[name] == value for name, value in stored.settings.items())
    progress = Progress(**manifest.progress)
    assert (progress.step, progress.position, progress.updates) == (1, 3, {"policy": 1, "critic": 1})


def test_what_a_run_never_stored_is_compared_only_where_its_value_is_known():
    resumed({"template": "any", "reference": "", "teacher": ""}, failure_reward="skip")
    with pytest.raises(UsageError, match="--max-staleness .0, now 1"):
        resumed(max_staleness=1)
    with pytest.raises(UsageError, match="the weights of --reference-model"):
        resumed({"reference": "new"})


def test_a_folder_of_data_is_known_by_its_typed_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "data").mkdir()
    tiny.write_rows(tmp_path / "data" / "train.jsonl", [{"question": "q", "answer": one} for one in (1, 2.5)])
    data = RawDataset([str(tmp_path / "data")], "train", "--data", DataSettings())
    now = data.validate().fingerprint

    def migrated(answer):
        rows = f"{{'question': 'q', 'answer': {answer}}}{{'question': 'q', 'answer': 2.5}}"
        stored = hashlib.sha256(hashlib.sha256(rows.encode()).hexdigest().encode()).hexdigest()
        assert stored != now
        return stored_run_migration.migrate_data_fingerprint(
            Manifest(fingerprints={"data": stored}), data, now
        ).fingerprints

    assert migrated(1.0) == {"data": now} != migrated(7.0)


def test_only_a_run_that_used_wandb_and_stored_no_id_gets_one(tmp_path):
    folder, file = RunFolder(tmp_path), tmp_path / "wandb" / "run_id"
    stored_run_migration.migrate_run_folder(folder)
    assert not file.parent.exists()
    file.parent.mkdir()
    stored_run_migration.migrate_run_folder(folder)
    assert file.read_text().strip() == hashlib.sha256(bytes(tmp_path)).hexdigest()[:16]
    file.write_text("own")
    stored_run_migration.migrate_run_folder(folder)
    assert file.read_text() == "own"


@pytest.mark.parametrize("ignored", [True, False])
def test_an_adapter_beside_the_weights_counts_only_if_the_run_trained_on_it(model, tmp_path, ignored):
    adapt(model(), tmp_path / "a", peft.LoraConfig(r=2, target_modules=["up_proj"]), beside=True)
    began_with = ModelFiles.find(str(model() if ignored else tmp_path / "a"))
    fingerprint, key = began_with.fingerprint(), "model.layers.0.mlp.up_proj.weight"

    checkpoint = tmp_path / "checkpoint"
    shutil.copytree(CHECKPOINT / "policy", checkpoint / "policy")
    adapters = {"policy": {"base_model_name_or_path": str(tmp_path / "a")}}
    Manifest(fingerprints={"model": fingerprint}, adapters=adapters).write(checkpoint)

    on_resume = stored_run_migration.migrate_model(ModelFiles.find(str(tmp_path / "a")), fingerprint)
    on_export = stored_run_migration.migrate_model(ModelFiles.find(str(checkpoint))).lora_base
    for files in (on_resume, on_export):
        assert torch.equal(read_whole(files.weights(), key), read_whole(began_with.weights(), key))
