# Hardware: --nodes 1 --gpus-per-node 8 --gpu-memory-gib 79.2 --host-memory-gib 715
# Note: `qwen3-32b-reward-model` trains a policy against the result, with `--reward model:runs/qwen3-32b-train-reward-model/hf`.
method: rm
model: Qwen/Qwen3-32B
data: HuggingFaceH4/ultrafeedback_binarized
data_split: train_prefs
eval_data: HuggingFaceH4/ultrafeedback_binarized
eval_split: test_prefs
eval_every: 100
out: runs/qwen3-32b-train-reward-model
tp: 4
pp: 2
chat_template_kwargs: {enable_thinking: false}
batch_size: 128
max_tokens: 4096
center_coef: 0.01
lr: 3.0e-6
lr_schedule: linear
warmup_steps: 20
