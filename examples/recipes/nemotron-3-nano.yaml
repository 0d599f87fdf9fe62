# Hardware: --nodes 1 --gpus-per-node 4 --gpu-memory-gib 79.2 --host-memory-gib 465
# Data: python tools/prepare_data.py gsm8k data/gsm8k
# Note: Four cards are the fewest in bfloat16. By formula it fits on three with `--pp 3 --rollout-dtype fp8`, and on one with `--lora-rank 16`.
# Note: The shapes are from public copies of its config.
model: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
eval_every: 25
reward: math
out: runs/nemotron-3-nano
ep: 4
rollout_dp: 4
algo: gspo
updates_per_step: 4
routing_replay: true
max_new_tokens: 7168
