# Hardware: --nodes 1 --gpus-per-node 8 --gpu-memory-gib 79.2 --host-memory-gib 931
# Data: python tools/prepare_data.py gsm8k data/gsm8k
# Note: The shapes are from slime's `scripts/models/qwen3.5-35B-A3B.sh`.
model: Qwen/Qwen3.5-35B-A3B
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
eval_every: 25
reward: math
out: runs/qwen3.5-35b-a3b
ep: 8
rollout_dp: 8
algo: gspo
updates_per_step: 4
routing_replay: true
max_new_tokens: 7168
