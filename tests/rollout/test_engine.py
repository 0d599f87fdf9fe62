import torch

from tests.support import oracle
from tests.support.ranks import on_ranks


def test_requests_can_be_added_and_aborted_between_steps(job, model):
    settings, folder = job(kv_cache_gib=0.01), model()

    def on_rank():
        from megarl.config.loading import load_config
        from megarl.rollout.engine import Engine, EngineRequest
        from megarl.weights.model_files import ModelFiles

        config = load_config(settings | {"sampling_options": {"ignore_eos": True}})[0]
        engine = Engine(ModelFiles.find(config.model), config, config, config.engine_limits(1), 1, [])
        engine.wake_weights()
        engine.model.load_weights(oracle.tensors(oracle.load(folder)).items())
        engine.wake_cache()
        engine.submit(EngineRequest(0, [5, 6], 0, 30))
        engine.submit(EngineRequest(1, [7], 1, 6))
        replies, steps = engine.step() + engine.step(), 2
        engine.abort([0])
        engine.submit(EngineRequest(2, [8, 9, 10], 2, 2))
        while engine.busy:
            replies, steps = replies + engine.step(), steps + 1
        return replies, steps

    ((replies, steps),) = on_ranks(1, on_rank)
    assert [(reply.number, len(reply.ids), reply.finish_reason) for reply in replies] == [
        (2, 2, "length"),
        (1, 6, "length"),
    ]
    assert steps < 10
    plain = oracle.Oracle(oracle.load(folder))
    for reply, prompt in zip(replies, ([8, 9, 10], [7]), strict=True):
        wanted = plain.logprobs(plain.policy, {"prompt_ids": prompt, "response_ids": reply.ids})[0]
        torch.testing.assert_close(torch.tensor(reply.logprobs), wanted, atol=1e-4, rtol=0)
