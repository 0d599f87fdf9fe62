"""vLLM schedules a step ahead, here as on a GPU. Responses that end on an end token leave that step in flight."""

import pytest

from tests.run.test_carrying import GAME, assert_matches_each_version
from tests.support import episodes, tiny
from tests.support.runs import Run, lines

slow = pytest.mark.slow
FAMILIES = [pytest.param("llama", marks=slow), "qwen3_moe"]
FAMILIES += [pytest.param(family, marks=slow) for family in ("deepseek_v3", "qwen3_5", "nemotron_h")]


def watched(settings, log):
    """The run, and what its engine held each time that it was put to sleep."""

    def watch():
        import json

        from megarl.rollout.engine import Engine

        sleep = Engine.sleep

        def noted(engine):
            found = {"in_flight": len(engine.llm.engine_core.engine_core.batch_queue), "block": engine.block_tokens}
            with log.open("a") as file:
                print(json.dumps(found), file=file)
            sleep(engine)

        Engine.sleep = noted

    run = Run(1, settings, watch)
    assert any(sleep["in_flight"] for sleep in lines(log))
    return run, lines(log)[0]["block"]


@pytest.fixture
def ending(job, tmp_path):
    """About one token in ten ends a turn. The rate keeps Adam from magnifying the rounding of tiny gradients."""
    # Half of the prompts fill a block of 64 tokens, and pass the 128 that the tiny DeepSeek's YaRN is scaled to.
    rows = [{"question": f"{n}?" + "!" * (125 * (n % 2)), "answer": n} for n in range(24)]
    settings = {"data": str(tiny.write_rows(tmp_path / "rows.jsonl", rows)), "max_prompt_tokens": 150, "lr": 1e-4}
    return lambda family, **changes: job(
        model=str(episodes.save(tmp_path / family, [], family)), max_new_tokens=150, **settings, **changes
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_responses_that_end_on_end_tokens(ending, tmp_path, family):
    run, block = watched(ending(family, steps=3, engine_options={"block_size": 64}), tmp_path / "sleeps")
    run.assert_matches_the_oracle()
    assert {row["finish_reason"] for step in (1, 2, 3) for row in run.rollouts(step)} == {"stop"}
    assert block == 64 and max(row["rollout/cached_share"] for row in run.metrics) > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_episodes_that_are_interrupted_and_carried(ending, tmp_path, family):
    (tmp_path / "game.py").write_text(GAME)
    settings = {"environment": f"{tmp_path}/game.py:Game", "max_turns": 3, "max_staleness": 2, "steps": 3}
    run, _ = watched(ending(family, **settings), tmp_path / "sleeps")
    assert_matches_each_version(run)
