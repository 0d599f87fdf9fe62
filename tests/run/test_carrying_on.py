"""Starting again with no checkpoint, and carrying on with other data."""

import shutil

from tests.support import tiny
from tests.support.runs import Run, lines


def test_a_branch_trains_on_all_of_its_new_data_and_a_rerun_keeps_the_old_records(job, tmp_path):
    common = {"steps": None, "prompts_per_step": 6, "samples_per_prompt": 2, "max_new_tokens": 3}
    first = Run(1, job(**common))
    rows = [{"question": f"new {n}", "answer": n} for n in range(14)]
    data = str(tiny.write_rows(tmp_path / "new.jsonl", rows))
    branch = Run(1, {"resume_from": str(first.path), "out": str(tmp_path / "branch"), "data": data})
    assert [row["step"] for row in branch.metrics] == [1, 2, 3, 4, 5]
    trained = sorted(row["answer"] for step in (3, 4, 5) for row in branch.rollouts(step))
    assert trained == sorted(2 * list(range(14))) and "--steps 0" not in branch.output

    idle = {"resume_from": str(first.path), "out": str(tmp_path / "idle"), "lr": 0.1}
    assert "would train nothing" in str(Run(1, idle, refused=True).error)

    metrics, rollouts = first.metrics, first.rollouts(2)
    shutil.rmtree(first.path / "checkpoints")
    shutil.rmtree(first.path / "hf")
    again, aside = Run(1, job(**common | {"steps": 1})), first.path / "superseded" / "1"
    assert "had reached step 2, but has no checkpoint, so it begins again at step 1" in again.output
    assert str(aside) in again.output and len(again.metrics) == 1
    assert lines(aside / "metrics.jsonl") == metrics and lines(aside / "rollouts" / "step_000002.jsonl") == rollouts
