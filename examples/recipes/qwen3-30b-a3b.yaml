# Hardware: --nodes 1 --gpus-per-node 8 --gpu-memory-gib 79.2 --host-memory-gib 715
# Data: python tools/prepare_data.py gsm8k data/gsm8k
model: Qwen/Qwen3-30B-A3B
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
eval_every: 25
reward: math
out: runs/qwen3-30b-a3b
tp: 2
ep: 4
rollout_tp: 4
algo: gspo
updates_per_step: 4
max_new_tokens: 7168
optimizer_offload: "on"  # it would just fit without, but only while the experts are evenly loaded
