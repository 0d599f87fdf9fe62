import pytest

from megarl.config.loading import load_config
from megarl.startup.model_specs import find_models, warn_of_unsharded_rewards


@pytest.mark.parametrize(("pp", "sharded"), [(2, True), (3, False)])
def test_a_reward_model_that_the_layout_does_not_divide_runs_on_the_cpu(job, model, capsys, pp, sharded):
    folder = model("llama", "SequenceClassification", num_labels=1, num_hidden_layers=2)
    config, _ = load_config(job(reward=f"model:{folder}", pp=pp))
    models = find_models(config)
    warn_of_unsharded_rewards(config, models)
    warning = capsys.readouterr().err
    assert models.reward_models[0].sharded == sharded
    assert not warning if sharded else "on the CPU" in warning and str(folder) in warning
