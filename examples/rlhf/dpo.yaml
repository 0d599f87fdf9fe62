# In place of stages 2 and 3: DPO learns from the same pairs directly.
method: dpo
model: runs/rlhf/sft
data: data/complaints/pairs.jsonl
eval_data: data/complaints/pairs_test.jsonl
out: runs/rlhf/dpo
steps: 8
batch_size: 8
max_tokens: 64
lr: 1.0e-5
