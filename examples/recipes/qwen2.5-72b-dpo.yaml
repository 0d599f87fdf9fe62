# Hardware: --nodes 2 --gpus-per-node 8 --gpu-memory-gib 79.2 --host-memory-gib 931
# Note: The reference is loaded only before training, and let go before the policy is. To go on from `qwen2.5-72b-sft`, give `--model runs/qwen2.5-72b-sft`.
method: dpo
model: Qwen/Qwen2.5-72B-Instruct
data: HuggingFaceH4/ultrafeedback_binarized
data_split: train_prefs
eval_data: HuggingFaceH4/ultrafeedback_binarized
eval_split: test_prefs
eval_every: 100
out: runs/qwen2.5-72b-dpo
tp: 8
pp: 2
batch_size: 128
max_tokens: 4096
lr: 5.0e-7
lr_schedule: cosine
warmup_steps: 20
