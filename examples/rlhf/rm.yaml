# Stage 2: a reward model learns to prefer the polite reply.
method: rm
model: runs/rlhf/sft
data: data/complaints/pairs.jsonl
eval_data: data/complaints/pairs_test.jsonl
out: runs/rlhf/rm
steps: 8
batch_size: 8
max_tokens: 64
lr: 3.0e-5
center_coef: 0.01
