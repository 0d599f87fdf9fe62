# Hardware: --nodes 2 --gpus-per-node 8 --gpu-memory-gib 79.2 --host-memory-gib 931
# Data: python tools/prepare_data.py gsm8k data/gsm8k
model: Qwen/Qwen2.5-72B-Instruct
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
eval_every: 25
reward: math
out: runs/qwen2.5-72b-32k
tp: 8
pp: 2
max_prompt_tokens: 2048
max_new_tokens: 30720
max_staleness: 2
