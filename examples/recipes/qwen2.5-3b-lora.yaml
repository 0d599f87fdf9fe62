# Hardware: --nodes 1 --gpus-per-node 1 --gpu-memory-gib 23.6 --host-memory-gib 29
# Data: python tools/prepare_data.py gsm8k data/gsm8k
model: Qwen/Qwen2.5-3B-Instruct
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
eval_every: 25
reward: math
out: runs/qwen2.5-3b-lora
max_prompt_tokens: 512
lora_rank: 32
lr: 1.0e-5
