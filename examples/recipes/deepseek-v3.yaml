# Hardware: --nodes 12 --gpus-per-node 8 --gpu-memory-gib 79.2 --host-memory-gib 931
# Data: python tools/prepare_data.py gsm8k data/gsm8k
# Note: These are the fewest such cards on which the planner finds a layout. Each engine spans four nodes. The shapes are from slime's `scripts/models/deepseek-v3.sh`.
# Layout: The faster layouts leave under 5% of the card to spare.
model: deepseek-ai/DeepSeek-V3
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
eval_every: 25
reward: math
out: runs/deepseek-v3
tp: 8
pp: 12
rollout_tp: 4
rollout_dp: 8
algo: gspo
updates_per_step: 4
routing_replay: true
max_new_tokens: 7168
