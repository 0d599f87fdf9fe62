# Hardware: --nodes 2 --gpus-per-node 8 --gpu-memory-gib 79.2 --host-memory-gib 931
method: sft
model: Qwen/Qwen2.5-72B-Instruct
data: HuggingFaceH4/ultrachat_200k
data_split: train_sft
out: runs/qwen2.5-72b-sft
tp: 8
pp: 2
batch_size: 128
max_tokens: 8192
lr: 5.0e-6
lr_schedule: cosine
warmup_steps: 20
