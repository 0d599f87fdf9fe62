# Hardware: --nodes 1 --gpus-per-node 8 --gpu-memory-gib 79.2 --host-memory-gib 931
# Data: python tools/prepare_data.py gsm8k data/gsm8k
# Note: The teacher shares the student's layout, and waits on the host between its turns if that is needed.
model: Qwen/Qwen2.5-7B-Instruct
teacher_model: Qwen/Qwen2.5-72B-Instruct
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
eval_every: 25
eval_samples: 2
keep_best: eval/teacher/kl
out: runs/qwen2.5-7b-distil
tp: 4
pp: 2
prompts_per_step: 256
samples_per_prompt: 1
max_new_tokens: 2048
