# GRPO against a real classifier, which scores how positive each continuation is. Runs on a CPU:
#   python tools/train_rl.py --config examples/recipes/sentiment.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/data/openings.csv
eval_data: examples/data/openings_test.csv
reward: model:distilbert/distilbert-base-uncased-finetuned-sst-2-english
reward_label: POSITIVE
out: runs/sentiment
steps: 10
prompts_per_step: 4
eval_samples: 4
max_prompt_tokens: 32
max_new_tokens: 10
lr: 2.0e-5
