# Hardware: --nodes 1 --gpus-per-node 8 --gpu-memory-gib 79.2 --host-memory-gib 931
# Data: python tools/prepare_data.py gsm8k data/gsm8k
# Note: Attention and every expert are adapted. Each copy of the weights takes 57 GiB a card, so no fewer cards would do.
# Note: A rank saves 61,000 small tensors, which takes about a minute, as extrapolated from a CPU.
# Layout: The faster layouts leave under 5% of the card to spare.
model: Qwen/Qwen3-235B-A22B
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
eval_every: 25
reward: math
out: runs/qwen3-235b-a22b-lora
tp: 2
pp: 4
rollout_tp: 4
rollout_dp: 2
lora_rank: 16
lora_export: adapter
lr: 1.0e-5
algo: gspo
updates_per_step: 4
max_new_tokens: 7168
