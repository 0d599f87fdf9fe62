# Hardware: --nodes 4 --gpus-per-node 8 --gpu-memory-gib 79.2 --host-memory-gib 931
# Data: python tools/prepare_data.py gsm8k data/gsm8k
# Note: These are the fewest such cards on which the planner finds a layout. One engine spans all four nodes.
model: Qwen/Qwen3-235B-A22B
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
eval_every: 25
reward: math
out: runs/qwen3-235b-a22b
pp: 4
cp: 2
ep: 8
rollout_dp: 32
algo: gspo
updates_per_step: 4
max_new_tokens: 7168
