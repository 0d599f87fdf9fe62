"""The trainer alone, on given samples, with everything that it computes brought back as whole tensors."""

import math
import random
from collections import defaultdict
from dataclasses import replace

import torch

from tests.support.ranks import on_ranks


def make_samples(seed=0, groups=4, size=3, longest=12):
    """Lengths from 1 up, one tied group, and one sample whose reward failed."""
    rng, samples = random.Random(seed), []
    for group in range(groups):
        prompt = [rng.randrange(131) for _ in range(rng.randint(2, 14) if group else 1)]
        for number in range(size):
            ids = [rng.randrange(131) for _ in range(rng.randint(2, longest) if group != number else 1)]
            reward = 0.1 if group == 1 else None if (group, number) == (2, 0) else rng.random()
            logprobs = [rng.gauss(-5, 1) for _ in ids]
            samples.append(
                {"group": group, "prompt_ids": prompt, "response_ids": ids, "reward": reward, "logprobs": logprobs}
            )
    return samples


def assemble(slabs):
    """Every element must be covered exactly once."""
    by_key, whole = defaultdict(list), {}
    for box, values in slabs:
        by_key[box[0]].append((*box[1:], values))
    for key, parts in by_key.items():
        shape = max(p[0] + p[2] for p in parts), max(p[1] + p[3] for p in parts)
        whole[key], seen = torch.zeros(shape, dtype=parts[0][-1].dtype), torch.zeros(shape)
        for row, col, rows, cols, values in parts:
            whole[key][row : row + rows, col : col + cols] = values
            seen[row : row + rows, col : col + cols] += 1
        assert (seen == 1).all(), key
    return whole


def build(size, settings, overrides=None):
    """On a rank. `overrides` are tensors that replace the loaded ones, by role."""
    from megarl.config.loading import load_config
    from megarl.config.process_grid import ProcessGrid
    from megarl.families.model_weights import model_weights, shapes
    from megarl.runtime import world
    from megarl.runtime.offload import OffloadManager
    from megarl.runtime.phases import Phases
    from megarl.startup.model_specs import find_models
    from megarl.startup.user_functions import load_functions
    from megarl.training.assembly import build_models
    from megarl.training.trainer import Trainer
    from megarl.weights.layouts import matrix, whole
    from megarl.weights.sources import Fresh

    base = {
        "dtype": "float32",
        "recompute": "off",
        "optimizer_offload": "off",
        "weight_offload": "off",
        "micro_batch_tokens": 1000,
        "max_logprob_gap": 0,
        "max_prompt_tokens": 32,
        "max_new_tokens": 16,
    }
    config, problems = load_config(base | settings)
    assert not problems
    config = config.resolved()
    models, grid = find_models(config), ProcessGrid.of(config, size)
    world.split(grid)

    def load(role, model):
        model.load(Fresh(models.files[role].weights(), shapes(model_weights(model.arch))))
        for box, target in map(model.slab, model.layout.pieces):
            if (values := (overrides or {}).get(role.name, {}).get(box.key)) is not None:
                target.copy_(matrix(values)[box.within(whole(box.key, values.shape))])

    offload, balance = OffloadManager(config.weight_offload, Phases()), config.moe_balance_coef
    built = build_models(
        models.architectures, grid, offload, load, memory=config, optimizer=config, balance_coef=balance
    )
    return Trainer(config, config, config.micro_batch_tokens, offload, *built, load_functions(config))


def take_step(trainer, rows, step=1, steps=1):
    """On a rank."""
    from megarl.algorithms.schedules import learning_rates
    from megarl.run import loop
    from megarl.runtime import world

    config = trainer.settings
    return loop.learn(
        trainer, as_samples(rows, world.size()), learning_rates(config, step, steps, config.critic_warmup)
    )


def as_samples(rows, size):
    """On a rank. The responses are scattered over the ranks, as engines leave them."""
    from megarl.runtime import world
    from megarl.samples import Key, Prompt, Sample, Tokens

    samples = []
    for number, row in enumerate(rows):
        tokens = Tokens.drawn(row["response_ids"], row["logprobs"])
        if "loss_mask" in row:
            tokens = replace(tokens, chosen=torch.tensor(row["loss_mask"], dtype=torch.bool))
        sample = Sample(Key(group=row["group"]), Prompt(row["group"], row["prompt_ids"]), number % min(size, 2))
        sample.finish(tokens)
        sample.reward = math.nan if row["reward"] is None else row["reward"]
        if sample.owner != world.rank():
            sample.held = None
        samples.append(sample)
    return samples


def learn(size, steps, overrides=None, **settings):
    """Runs the steps. Returns each update's gradient, the final weights, the metrics, and the first outputs."""

    def on_rank():
        from megarl.training import pipeline
        from megarl.training.batches import distribute

        trainer, found = build(size, settings, overrides), defaultdict(list)

        def copied(slabs):
            return [(tuple(box), values.cpu().clone()) for box, values in slabs]

        real = pipeline.sharded_logprobs

        def raw_logits(hidden, weight, *_):
            return ((hidden @ weight.T).float() / trainer.policy.model.arch.logit_divisor,)

        pipeline.sharded_logprobs = raw_logits
        for role, learner in trainer.learners.items():
            samples, model = as_samples(steps[0], size), learner.model
            (batches,) = distribute([samples], model, trainer.micro_batch_tokens)
            with trainer.offload.using(role):
                pipeline.infer(model, batches, "out")
            has_a_shard = model.is_last_stage and not role.gives_values and model.grid.cp_rank(model.rank) == 0
            for batch in batches if has_a_shard or model.reports else ():
                found[role.name, "outputs"] += [(samples.index(s), out) for s, out in batch.by_sample("out").items()]

            def step(lr, role=role, learner=learner, real_step=learner.step):
                found[role.name, "gradient", learner.updates] += copied(learner.slabs("gradient", owned_only=True))
                return real_step(lr)

            learner.step = step
        pipeline.sharded_logprobs = real
        metrics = [take_step(trainer, rows, number, len(steps)) for number, rows in enumerate(steps, 1)]
        for role, learner in trainer.learners.items():
            trainer.offload.bring_weights(role)
            model = learner.model
            found[role.name, "weights"] = copied(map(model.slab, model.owned_pieces()))
            found[role.name, "copies"] = copied(map(model.slab, model.layout.pieces))
            found[role.name, "exp_avg"] = copied(learner.slabs("exp_avg", owned_only=True))
        return found, metrics

    results, merged = on_ranks(size, on_rank), defaultdict(list)
    for found, _ in results:
        for key, items in found.items():
            merged[key] += items
    outcome = {key: assemble(items) for key, items in merged.items() if key[1] not in ("outputs", "copies")}
    for role in {key[0] for key in merged}:
        parts = [
            [out for number, out in merged[role, "outputs"] if number == wanted] for wanted in range(len(steps[0]))
        ]
        outcome[role, "outputs"] = [torch.cat(shards, -1) for shards in parts]
        for (key, row, col, rows, cols), values in merged[role, "copies"]:  # norms, tied embeddings, replicas
            assert torch.equal(values, outcome[role, "weights"][key][row : row + rows, col : col + cols]), key
    return outcome | {"metrics": results[0][1]}
