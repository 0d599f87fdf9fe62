# Hardware: --nodes 2 --gpus-per-node 8 --gpu-memory-gib 79.2 --host-memory-gib 931
# Data: python tools/prepare_data.py gsm8k data/gsm8k
# Note: Download Qwen/Qwen3-32B to `models/Qwen3-32B-yarn`, and turn YaRN on in its `config.json`, as its makers describe:
# Note: `"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}`.
model: models/Qwen3-32B-yarn
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
eval_every: 25
reward: math
out: runs/qwen3-32b-128k
tp: 8
prompts_per_step: 16
max_prompt_tokens: 8192
max_new_tokens: 122880
max_staleness: 2
