# Hardware: --nodes 1 --gpus-per-node 8 --gpu-memory-gib 44.4 --host-memory-gib 238
# Data: python tools/prepare_data.py gsm8k data/gsm8k
model: Qwen/Qwen2.5-72B-Instruct
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
eval_every: 25
reward: math
out: runs/qwen2.5-72b-lora
pp: 8
rollout_tp: 8
lora_rank: 32
lr: 1.0e-5
kl_coef: 0.001
