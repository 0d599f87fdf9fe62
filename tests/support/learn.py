"""The trainer alone, on given samples, with everything that it computes brought back as whole tensors."""

import math
import random
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import torch

from tests.support.ranks import on_ranks, rank_group
from tests.support.samples import scored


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


def build(settings, overrides=None, steps=1):
    """On a rank. Returns an `Updater`. `overrides` are tensors that replace the loaded ones, by role."""
    from megarl.config.loading import load_config
    from megarl.config.process_grid import ProcessGrid
    from megarl.families.model_weights import model_weights, shapes
    from megarl.rl.update import Updater
    from megarl.runtime import world
    from megarl.runtime.offload import OffloadManager
    from megarl.runtime.phase_timers import Phases
    from megarl.startup.build import build_teacher
    from megarl.startup.model_specs import find_models
    from megarl.startup.user_functions import load_functions
    from megarl.training.trainer_factory import build_trainers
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
    models, grid = find_models(config), ProcessGrid.of(config, rank_group().size)
    world.split(grid, rank_group().timeout)

    def load(role, model):
        model.load(Fresh(models.files[role].weights(), shapes(model_weights(model.arch))))
        for box, target in map(model.slab, model.layout.pieces):
            if (values := (overrides or {}).get(role.name, {}).get(box.key)) is not None:
                target.copy_(matrix(values)[box.within(whole(box.key, values.shape))])

    trainers = build_trainers(
        models.architectures,
        grid,
        OffloadManager(config.weight_offload, Phases()),
        rank_group(),
        load,
        memory=config,
        optimizer=config,
        max_tokens=1000,
        temperature=config.temperature,
        balance_coef=config.moe_balance_coef,
        routing_replay=False,
    )
    sections = {"algorithm": config, "optimizer": config, "max_new_tokens": config.max_new_tokens}
    parts = {"teacher": build_teacher(config, trainers), "functions": load_functions(config)}
    return Updater(trainers, rank_group(), **sections, **parts, schedule_steps=steps)


def take_step(updater, rows, step=1):
    """On a rank."""
    return updater.update(as_samples(rows, version=step - 1), step).metrics


def as_samples(rows, version=0):
    """On a rank. The responses are scattered over the ranks, as engines leave them."""
    samples, ranks = [], rank_group()
    for number, row in enumerate(rows):
        tokens = row["prompt_ids"], row["response_ids"], row["logprobs"], row.get("loss_mask")
        reward = math.nan if row["reward"] is None else row["reward"]
        sample = scored(row["group"], *tokens, owner=number % min(ranks.size, 2), reward=reward)
        sample.trajectory.sequences[0].response.versions.fill(version)
        samples.append(sample if sample.owner == ranks.rank else replace(sample, trajectory=None))
    return samples


def packed(trainer, rows):
    """On a rank. Its micro-batches, in which the sequences are numbered as the rows."""
    from megarl.rl.train_batch import pack_samples

    return pack_samples(as_samples(rows), trainer).micro_batches


def learn(size, steps, overrides=None, prepare=lambda: None, **settings):
    """Runs the steps. Returns each update's gradient, the final weights, the metrics, and the first outputs."""

    def on_rank():
        from megarl.training import pipeline

        prepare()
        updater, found = build(settings, overrides, len(steps)), defaultdict(list)
        trained = {role: trainer for role, trainer in updater.trainers.items() if role.trains}

        def copied(slabs):
            return [(tuple(box), values.cpu().clone()) for box, values in slabs]

        def raw_logits(hidden, weight, *_):
            arch = updater.policy.model.arch
            logits = (hidden @ weight.T).float() / arch.logit_divisor
            return (arch.logit_cap * (logits / arch.logit_cap).tanh() if arch.logit_cap else logits,)

        for role, trainer in trained.items():
            model = trainer.model
            with mock.patch.object(pipeline, "sharded_logprobs", raw_logits):
                outputs = trainer.forward_packed(packed(trainer, steps[0]))
            has_a_shard = not role.gives_values and model.grid.cp_rank(model.rank) == 0
            found[role.name, "outputs"] += outputs.items() if has_a_shard or model.reports else ()

        def keep_the_gradient(trainer):
            optimizer = trainer.optimizer
            found[trainer.role.name, "gradient", optimizer.updates] += copied(optimizer.slabs("gradient", True))

        updater.callbacks.before_optim_step = keep_the_gradient
        metrics = [take_step(updater, rows, number) for number, rows in enumerate(steps, 1)]
        for role, trainer in trained.items():
            trainer.offload.bring_weights(role)
            model = trainer.model
            found[role.name, "weights"] = copied(map(model.slab, model.owned_pieces()))
            found[role.name, "copies"] = copied(map(model.slab, model.layout.pieces))
            found[role.name, "exp_avg"] = copied(trainer.optimizer.slabs("exp_avg", owned_only=True))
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
