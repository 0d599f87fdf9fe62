"""Which checkpoints are kept, and what a kill in the middle of publishing leaves."""

import os
from pathlib import Path

import pytest

from megarl.checkpoint import manifest
from megarl.checkpoint.run_folder import INTERIM, RunFolder


@pytest.mark.parametrize(
    ("keep", "best", "left"), [(2, None, [4, 5, 6]), (1, 2, [2, 5, 6]), (0, None, [2, 4, 5, 6]), (1, 3, [3, 5, 6])]
)
def test_the_newest_interim_checkpoint_is_kept_beside_the_others(tmp_path, keep, best, left):
    folder = RunFolder(tmp_path)
    for step in range(1, 7):
        folder.checkpoint(step).mkdir(parents=True)
        if step % 2:
            (folder.checkpoint(step) / INTERIM).touch()
    folder.prune(keep, best)
    assert folder.steps() == left


@pytest.mark.parametrize(("renames", "left"), [(0, "old"), (1, "old"), (2, "new")])
def test_a_folder_that_is_being_replaced_is_never_lost(tmp_path, monkeypatch, renames, left):
    folder, rename, done = RunFolder(tmp_path), Path.rename, []
    target = folder.checkpoint(1)
    for place, name in ((target, "old"), (manifest.aside(target), "new")):
        place.mkdir(parents=True)
        (place / name).touch()

    def rename_until_killed(path, to):
        if len(done) == renames:
            raise SystemExit
        done.append(path)
        return rename(path, to)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "rename", rename_until_killed)
        manifest.publish(target)
    folder.lock()
    folder.unlock()
    assert os.listdir(folder.checkpoints) == [target.name] and os.listdir(target) == [left]
