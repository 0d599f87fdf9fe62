# Hardware: --nodes 1 --gpus-per-node 8 --gpu-memory-gib 79.2 --host-memory-gib 931
# Data: python tools/prepare_data.py gsm8k data/gsm8k
# Note: The shapes are from slime's `scripts/models/qwen3.5-27B.sh`, and its DeltaNet heads from public copies of its config.
model: Qwen/Qwen3.5-27B
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
eval_every: 25
reward: math
out: runs/qwen3.5-27b
tp: 4
cp: 2
max_new_tokens: 7168
