"""One plain Transformers model on the whole batch, with each algorithm written out from its paper.

Nothing here imports megarl. A sample is a line of rollouts/step_N.jsonl.
"""

import copy
import re
import statistics

import torch
import transformers

from tests.support import lora


def load(folder):
    has_tower = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    kind = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):  # a padding token that is sampled trains like any other
            module.padding_idx = None
    return model


def load_critic(folder):
    """A scalar head on the model: a reward model's last row, or zeros."""
    critic, found = transformers.AutoModelForTokenClassification.from_pretrained(
        folder, num_labels=1, dtype=torch.float32, output_loading_info=True
    )
    for key in found["missing_keys"]:
        critic.get_parameter(key).data.zero_()
    return critic


def logits(model, sample):
    """[response tokens, outputs], each from the position before its token."""
    ids = torch.tensor([sample["prompt_ids"] + sample["response_ids"]])
    outputs = _with_images(model, ids, sample) if "pixels" in sample else model(input_ids=ids)
    return outputs.logits[0, len(sample["prompt_ids"]) - 1 : -1]


def _with_images(model, ids, sample):
    """`pixels` is the processor's output. A placeholder that the policy drew is a token like any other."""
    token, embedding = model.config.image_token_id, model.get_input_embeddings()
    drawn = (ids == token) & torch.tensor([[0] * len(sample["prompt_ids"]) + sample["loss_mask"]], dtype=torch.bool)
    ids = ids.masked_fill(drawn, 0)
    kinds = {"mm_token_type_ids": (ids == token).int()} if "image_grid_thw" in sample["pixels"] else {}
    if model.config.model_type == "gemma3":
        kinds = {"token_type_ids": (ids == token).int()}
    model.base_model.rope_deltas = None  # or a row without images would take the last row's
    own = embedding(torch.tensor(token))
    with embedding.register_forward_hook(lambda _, __, out: torch.where(drawn[..., None], own, out)):
        return model(input_ids=ids, **sample["pixels"], **kinds)


def chosen(sample, values):
    """Of one value for each response token, those of the tokens that the policy chose. No others exist for a loss."""
    mask = sample.get("loss_mask", [1] * len(sample["response_ids"]))
    return torch.as_tensor(values)[torch.tensor(mask, dtype=torch.bool)]


def episodes(samples):
    """The rows of each. Most have one."""
    found = {}
    for number, sample in enumerate(samples):
        found.setdefault(sample.get("episode", number), []).append(sample)
    return list(found.values())


def tensors(model, what="data"):
    """By the names that checkpoints use, with one tensor for each expert."""
    mixtral, found = model.config.model_type in ("mixtral", "minimax_m2"), {}
    for name, parameter in model.named_parameters():
        if (value := getattr(parameter, what)) is None:
            continue
        if ".experts." in name and ".lora_" in name:
            found |= lora.by_expert(model, name, value)
            continue
        name = name.removeprefix("base_model.model.").replace(".default", "").replace(".base_layer", "")
        name = name.replace(".mlp.", ".block_sparse_moe.") if mixtral else name
        gate, up, down = ("w1", "w3", "w2") if mixtral else ("gate_proj", "up_proj", "down_proj")
        block, _, last = name.rpartition(".")
        parts = {"gate_up_proj": (gate, up), "up_proj": (up,), "down_proj": (down,)}.get(last)
        kind = "bias" if last.endswith("_bias") else "weight"
        if model.config.model_type == "gpt_oss" and block.endswith(".experts"):  # [experts, inputs, outputs]
            parts, value = (last.removesuffix("_bias"),), value.movedim(1, -1)
        for expert, stacked in enumerate(value if parts else ()):
            for part, rows in zip(parts, stacked.chunk(len(parts)), strict=True):
                found[f"{block}.{expert}.{part}.{kind}"] = rows.clone()
        if not parts:
            found[name] = value.clone()
    if model.config.model_type == "nemotron_h":
        return {re.sub(r"^model\.", "backbone.", name): value for name, value in found.items()}
    return found


def assert_close(got, wanted, tolerance=1e-4):
    """Each tensor, relative to its own norm. The floor only matters for gradients that are zero in theory."""
    assert got.keys() == wanted.keys()
    floor = 1e-3 * statistics.median(tensor.norm().item() for tensor in wanted.values()) + 1e-12
    errors = {k: ((got[k].view_as(w) - w).norm() / max(w.norm(), floor)).item() for k, w in wanted.items()}
    assert all(error <= tolerance for error in errors.values()), sorted(errors.items(), key=lambda e: -e[1])[:3]


class Oracle:
    def __init__(self, policy, critic=None, reference=None, teacher=None, **settings):
        defaults = {"algo": "grpo", "temperature": 1.0, "kl_coef": 0.0, "entropy_coef": 0.0, "tis_cap": 0.0}
        defaults |= {"lr": 1e-6, "critic_lr": 1e-5, "weight_decay": 0.0, "grad_clip": 1.0, "gamma": 1.0}
        defaults |= {"gae_lambda": 0.95, "value_clip": 0.2, "updates_per_step": 1, "passes_per_step": 1}
        defaults |= {"adam_betas": (0.9, 0.999), "adam_eps": 1e-8}
        defaults |= {"teacher_coef": 1.0, "teacher": teacher, "failure_reward": "lowest"}
        vars(self).update(defaults | settings)
        self.kl_in = settings.get("kl_in", "reward" if self.algo in ("ppo", "rloo", "reinforce_pp") else "loss")
        by_paper = {"gspo": "sequence_mean", "rloo": "sequence_sum", "dr_grpo": "constant"}
        self.aggregation = settings.get("aggregation", by_paper.get(self.algo, "token_mean"))
        self.policy, self.critic, self.reference = policy, critic, reference or copy.deepcopy(policy)
        self.optimizers = {"policy": self._adamw(policy, self.lr)}
        if critic:
            self.optimizers["critic"] = self._adamw(critic, self.critic_lr)
        self.gradients, self.norms = {"policy": [], "critic": []}, {"policy": [], "critic": []}

    def _adamw(self, model, lr):
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        matrices, vectors = ([p for p in trained.values() if (p.dim() > 1) == kind] for kind in (True, False))
        groups = [{"params": matrices, "weight_decay": self.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, lr=lr, betas=tuple(self.adam_betas), eps=self.adam_eps)

    def logprobs(self, model, sample):
        everything = (logits(model, sample) / self.temperature).log_softmax(-1)
        picked = everything[range(len(everything)), sample["response_ids"]]
        return chosen(sample, picked), chosen(sample, -(everything.exp() * everything).sum(-1))

    @torch.no_grad()
    def teacher_logprobs(self, sample):
        """Of the same response, after the teacher's own prompt if the sample has one."""
        prompt = sample.get("teacher_prompt_ids", sample["prompt_ids"])
        return self.logprobs(self.teacher, sample | {"prompt_ids": prompt})[0]

    def step(self, samples):
        samples = [dict(sample) for sample in samples]
        with torch.no_grad():
            for s in samples:
                s["old"], s["ref"] = self.logprobs(self.policy, s)[0], self.logprobs(self.reference, s)[0]
                s["penalty"] = self.kl_coef * (s["old"] - s["ref"]) * (self.kl_in == "reward")
                s["value"] = chosen(s, logits(self.critic, s)[:, 0]) if self.critic else torch.zeros_like(s["old"])
        self._failures(samples)
        (self._token_advantages if self.algo in ("ppo", "reinforce_pp") else self._group_advantages)(samples)
        count, size = self.updates_per_step, len(whole := episodes(samples))
        for _ in range(self.passes_per_step):
            for i in range(count):
                part = [row for rows in whole[i * size // count : (i + 1) * size // count] for row in rows]
                if self.critic:
                    self._update("critic", self.critic, self._value_loss(part))
                self._update("policy", self.policy, self._policy_loss(part))
        return samples

    def _failures(self, samples):
        """A failed episode that is not left out has one number as its total, whatever reward was saved for it."""
        whole = [rows for rows in episodes(samples) if rows[0]["reward"] is not None]
        is_alone = len({s["group"] for s in samples}) == len(episodes(samples))
        for failed in (rows for rows in whole if "error" in rows[0]):
            totals = [
                rows[0]["reward"] - sum(t["penalty"].sum().item() for t in rows)
                for rows in whole
                if "error" not in rows[0] and (is_alone or rows[0]["group"] == failed[0]["group"])
            ]
            total = min(0, min(totals)) if self.failure_reward == "lowest" else self.failure_reward
            for s in failed:
                assert abs(s["reward"] - total) < 1e-3
                s["reward"], s["penalty"] = total, 0 * s["penalty"]
                s.pop("step_rewards", None)

    def _group_advantages(self, samples):
        for s in samples:
            group = episodes([t for t in samples if t["group"] == s["group"] and t["reward"] is not None])
            rewards = [rows[0]["reward"] - sum(t["penalty"].sum().item() for t in rows) for rows in group]
            if s["reward"] is None or len(group) < 2:
                s["A"] = 0.0
                continue
            (own,) = (reward for reward, rows in zip(rewards, group, strict=True) if any(t is s for t in rows))
            if self.algo == "rloo":  # Ahmadian et al. 2024
                s["A"] = own - (sum(rewards) - own) / (len(rewards) - 1)
            elif self.algo == "dr_grpo":  # Liu et al. 2025
                s["A"] = own - statistics.mean(rewards)
            else:  # Shao et al. 2024
                s["A"] = (own - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)

    def _token_advantages(self, samples):
        """GAE (Schulman et al. 2016). With no values and lambda 1 it is REINFORCE++'s return (Hu 2025)."""
        lam, scored = self.gae_lambda if self.critic else 1.0, [s for s in samples if s["reward"] is not None]
        for s in scored:
            s["A"], running, following = torch.zeros_like(s["old"]), 0.0, 0.0
            early = chosen(s, s.get("step_rewards", [0.0] * len(s["response_ids"])))  # part of the reward
            for t in reversed(range(len(s["A"]))):
                reward = early[t] + (s["reward"] - early.sum()) * (t == len(s["A"]) - 1) - s["penalty"][t]
                running = reward + self.gamma * following - s["value"][t] + self.gamma * lam * running
                s["A"][t], following = running, s["value"][t]
            s["return"] = s["A"] + s["value"]
        everything = torch.cat([s["A"] for s in scored])
        for s in samples:
            s["A"] = (s["A"] - everything.mean()) / (everything.var() + 1e-8).sqrt() if s["reward"] is not None else 0.0

    def _policy_loss(self, samples):
        losses = []
        for s in samples:
            (new, entropy), A = self.logprobs(self.policy, s), s["A"]
            if self.teacher:  # Lu et al. 2025, "On-policy distillation"
                A = A + self.teacher_coef * (self.teacher_logprobs(s) - s["old"])
            ratio = (new - s["old"]).exp()
            if self.algo == "cispo":  # MiniMax-M1, 2025
                objective = ratio.clamp(max=5.0).detach() * A * new
            elif self.algo == "gspo":  # Zheng et al. 2025
                ratio = ratio.prod() ** (1 / max(1, len(ratio)))
                objective = torch.min(ratio * A, ratio.clamp(1 - 3e-4, 1 + 4e-4) * A).expand(len(new))
            else:  # Schulman et al. 2017; DAPO (Yu et al. 2025) clips higher
                objective = torch.min(ratio * A, ratio.clamp(0.8, 1.28 if self.algo == "dapo" else 1.2) * A)
            if self.tis_cap:
                objective = objective * (s["old"] - chosen(s, s["logprobs"])).exp().clamp(max=self.tis_cap)
            kl = (s["ref"] - new).exp() - (s["ref"] - new) - 1
            losses.append(-objective + self.kl_coef * kl * (self.kl_in == "loss") - self.entropy_coef * entropy)
        if self.aggregation == "sequence_mean":
            by_row = dict(zip(map(id, samples), losses, strict=True))
            joined = [torch.cat([by_row[id(row)] for row in rows]) for rows in episodes(samples)]
            return torch.stack([loss.sum() / max(1, len(loss)) for loss in joined]).mean()
        if self.aggregation == "sequence_sum":
            return torch.cat(losses).sum() / len(episodes(samples))
        if self.aggregation == "constant":
            return torch.cat(losses).sum() / len(episodes(samples)) / self.max_new_tokens
        return torch.cat(losses).mean()

    def _value_loss(self, samples):
        losses = []
        for s in (s for s in samples if s["reward"] is not None):
            value = chosen(s, logits(self.critic, s)[:, 0])
            near = s["value"] + (value - s["value"]).clamp(-self.value_clip, self.value_clip)
            losses.append(0.5 * torch.max((value - s["return"]) ** 2, (near - s["return"]) ** 2))
        return torch.cat(losses).mean()

    def _update(self, role, model, loss):
        model.zero_grad()
        loss.backward()
        self.gradients[role].append(tensors(model, "grad"))
        self.norms[role].append(
            torch.nn.utils.clip_grad_norm_(model.parameters(), self.grad_clip or float("inf")).item()
        )
        self.optimizers[role].step()
