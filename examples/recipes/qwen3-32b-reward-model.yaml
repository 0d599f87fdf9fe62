# Hardware: --nodes 1 --gpus-per-node 8 --gpu-memory-gib 79.2 --host-memory-gib 715
# Data: python tools/prepare_data.py gsm8k data/gsm8k
# Put your 32B sequence classifier, or a link to it, at models/Qwen3-32B-reward.
model: Qwen/Qwen3-32B
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
eval_every: 25
reward: model:models/Qwen3-32B-reward
out: runs/qwen3-32b-reward-model
tp: 4
pp: 2
rollout_tp: 8
chat_template_kwargs: {enable_thinking: false}
max_new_tokens: 3072
kl_coef: 0.01
