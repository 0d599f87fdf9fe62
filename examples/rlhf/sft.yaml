# Stage 1 of `make demo-rlhf`: a base model learns to answer complaints, half of the time rudely.
# Data: python tools/prepare_data.py complaints data/complaints
method: sft
model: HuggingFaceTB/SmolLM2-135M
chat_template: examples/rlhf/chat.jinja  # a base model has none. The export keeps this one
data: data/complaints/demonstrations.jsonl
eval_data: data/complaints/demonstrations_test.jsonl
out: runs/rlhf/sft
batch_size: 12
max_tokens: 64
lr: 2.0e-4
lr_schedule: linear
