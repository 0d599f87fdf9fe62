# Hardware: --nodes 1 --gpus-per-node 4 --gpu-memory-gib 79.2 --host-memory-gib 465
# Data: python tools/prepare_data.py gsm8k data/gsm8k
# Note: On two or three of these cards it fits only with LoRA. The shapes are from public copies of its config.
model: google/gemma-4-31B-it
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
eval_every: 25
reward: math
out: runs/gemma-4-31b
tp: 4
chat_template_kwargs: {enable_thinking: true}
max_new_tokens: 7168
