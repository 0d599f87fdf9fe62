# Stage 3: PPO follows the reward model, from which its critic starts too.
model: runs/rlhf/sft
critic_model: runs/rlhf/rm
reward: [model:runs/rlhf/rm, examples/rlhf/polite.py:polite]
reward_weights: [1, 0]  # the second is only watched
data: data/complaints/prompts.jsonl
eval_data: data/complaints/prompts_test.jsonl
out: runs/rlhf/ppo
algo: ppo
steps: 6
prompts_per_step: 24
max_prompt_tokens: 32
max_new_tokens: 16
eval_samples: 2
kl_coef: 0.05
gae_lambda: 1.0
lr: 1.0e-5
