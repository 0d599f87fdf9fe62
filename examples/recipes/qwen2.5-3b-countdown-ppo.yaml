# Hardware: --nodes 1 --gpus-per-node 8 --gpu-memory-gib 23.6 --host-memory-gib 119
# Data: python tools/prepare_data.py countdown data/countdown --rows 100000
# Note: To use TinyZero's own data and scorer, which looks for `Assistant:` in the text, add `--chat-template none --reward-text full`. Without them it scores every response 0.
# Layout: The faster layouts leave under 5% of the card to spare.
model: Qwen/Qwen2.5-3B-Instruct
data: data/countdown/train.jsonl
eval_data: data/countdown/test.jsonl
eval_every: 25
reward: [countdown, format]
reward_weights: [1.0, 0.1]
out: runs/qwen2.5-3b-countdown-ppo
tp: 2
pp: 2
rollout_tp: 4
algo: ppo
prompts_per_step: 256
updates_per_step: 4
max_prompt_tokens: 256
gae_lambda: 1.0
kl_coef: 0.001
