# Hardware: --nodes 2 --gpus-per-node 8 --gpu-memory-gib 79.2 --host-memory-gib 931
# Data: python tools/prepare_data.py gsm8k data/gsm8k
# Note: It fits in no layout on 8 or 12 of these cards.
model: openai/gpt-oss-120b
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
eval_every: 25
reward: math
out: runs/gpt-oss-120b
pp: 2
ep: 8
rollout_dp: 16
algo: gspo
updates_per_step: 4
max_new_tokens: 7168
