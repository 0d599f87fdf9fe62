# Counting shapes in images, on a CPU.
# Data: python tools/prepare_data.py shapes data/shapes --rows 630
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: data/shapes/train.jsonl
eval_data: data/shapes/test.jsonl
eval_every: 8
reward: math
out: runs/shapes
max_pixels: 262144  # one tile; the model's own processing makes 17
max_prompt_tokens: 128
max_new_tokens: 12
prompts_per_step: 8
steps: 16
lr: 1.0e-5
