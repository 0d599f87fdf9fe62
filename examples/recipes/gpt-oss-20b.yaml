# Hardware: --nodes 1 --gpus-per-node 2 --gpu-memory-gib 79.2 --host-memory-gib 357
# Data: python tools/prepare_data.py gsm8k data/gsm8k
model: openai/gpt-oss-20b
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
eval_every: 25
reward: math
out: runs/gpt-oss-20b
tp: 2
rollout_tp: 1
rollout_dp: 2
algo: gspo
updates_per_step: 4
max_new_tokens: 7168
