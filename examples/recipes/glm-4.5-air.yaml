# Hardware: --nodes 2 --gpus-per-node 8 --gpu-memory-gib 79.2 --host-memory-gib 931
# Data: python tools/prepare_data.py gsm8k data/gsm8k
# Note: The shapes are from slime's `scripts/models/glm4.5-106B-A12B.sh`.
# Layout: The faster layouts leave under 5% of the card to spare.
model: zai-org/GLM-4.5-Air
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
eval_every: 25
reward: math
out: runs/glm-4.5-air
pp: 2
cp: 2
ep: 8
rollout_tp: 2
rollout_dp: 8
algo: gspo
updates_per_step: 4
routing_replay: true
max_new_tokens: 7168
