# PPO on the demo task. Runs on a CPU: python tools/train_rl.py --config examples/recipes/sums-ppo.yaml
# Data: python tools/prepare_data.py sums data/sums
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/sums/train.jsonl
eval_data: data/sums/test.jsonl
reward: math
out: runs/sums-ppo
algo: ppo
steps: 14
prompts_per_step: 8
samples_per_prompt: 4
max_prompt_tokens: 64
max_new_tokens: 12
gae_lambda: 1.0
lr: 1.0e-5
critic_lr: 1.0e-4
