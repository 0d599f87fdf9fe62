# `make demo`: GRPO trains a small model to get sums right within a few tokens, over two pipeline stages.
# Data: python tools/prepare_data.py sums data/sums
# Layout: Two stages, to show a pipeline at work. It is not chosen for speed.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/sums/train.jsonl
eval_data: data/sums/test.jsonl
reward: math
out: runs/demo
pp: 2
steps: 10
prompts_per_step: 4
samples_per_prompt: 8
max_prompt_tokens: 64
max_new_tokens: 12
lr: 2.0e-5
