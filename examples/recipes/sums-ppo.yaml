# PPO on the demo task. Runs on a CPU: python tools/train_rl.py --config examples/recipes/sums-ppo.yaml
# Data: python tools/prepare_data.py sums data/sums
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/sums/train.jsonl
eval_data: data/sums/test.jsonl
reward: math
out: runs/sums-ppo
algo: ppo
steps: 16
prompts_per_step: 8
samples_per_prompt: 4
max_prompt_tokens: 64
max_new_tokens: 12
updates_per_step: 4
critic_warmup: 6
lr: 2.0e-6
critic_lr: 5.0e-5
