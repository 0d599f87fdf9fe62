# On-policy distillation with no reward, on a CPU.
# Data: python tools/prepare_data.py sums data/sums
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model: HuggingFaceTB/SmolLM2-360M-Instruct
data: data/sums/train.jsonl
eval_data: data/sums/test.jsonl
eval_samples: 2
eval_every: 8
out: runs/distil
prompts_per_step: 4
samples_per_prompt: 8
max_prompt_tokens: 64
max_new_tokens: 16
steps: 16
lr: 1.0e-5
