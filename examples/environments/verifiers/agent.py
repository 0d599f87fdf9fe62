"""Runs a verifiers task through verifiers' own harness and scoring, with megarl's endpoint as its model."""

import verifiers.v1 as vf

# The null harness only chats, so it may run on this machine. One that runs the model's code needs a container.
SEAT = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
ENV = vf.load_environment(vf.resolve_env_config({"taskset": {"id": "repeat-words"}, "agent": SEAT}))
TASKS = list(ENV.taskset)


async def run(row: dict, base_url: str, api_key: str, seed: int) -> dict:
    client = vf.EvalClientConfig(base_url=base_url, api_key_var="OPENAI_API_KEY")
    async with ENV.serving():
        episode = await ENV.run_episode(TASKS[int(seed) % len(TASKS)], vf.ModelContext("policy", client))
    if not episode.ok:
        raise RuntimeError(episode.last_error or episode.traces[-1].last_error)
    (trace,) = episode.traces
    scores = {name: reward.score for name, reward in trace.rewards.items() if reward}
    return {**trace.metrics, **scores, "reward": trace.reward}
