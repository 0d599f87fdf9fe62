# Hardware: --nodes 1 --gpus-per-node 8 --gpu-memory-gib 79.2 --host-memory-gib 931
# Data: python tools/prepare_data.py shapes data/shapes
# Note: The tower's activations are computed, since a trace shows no images. The step's time leaves the tower out.
model: Qwen/Qwen2.5-VL-7B-Instruct
data: data/shapes/train.jsonl
eval_data: data/shapes/test.jsonl
eval_every: 25
reward: math
out: runs/qwen2.5-vl-7b
tp: 2
rollout_tp: 4
max_pixels: 1003520  # 1,280 tokens
max_prompt_tokens: 2048
max_new_tokens: 2048
