# Hardware: --nodes 2 --gpus-per-node 8 --gpu-memory-gib 79.2 --host-memory-gib 476
# Data: python tools/prepare_data.py math data/math --tags
model: Qwen/Qwen2.5-7B-Instruct
data: data/math/train.jsonl
eval_data: data/math/test.jsonl
eval_every: 25
reward: [math, format]
reward_weights: [1.0, 0.2]
out: runs/qwen2.5-7b-math
tp: 2
rollout_tp: 4
prompts_per_step: 128
max_new_tokens: 3072
epochs: 3
