# Two turns with an environment. The secret is only in its answer to the first guess. Runs on a CPU:
#   python tools/train_rl.py --config examples/recipes/guessing.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
environment: examples/episodes/guessing.py:GuessingGame
data: examples/data/colours.csv
eval_data: examples/data/colours_test.csv
out: runs/guessing
max_turns: 2
stop: [".", "!", ",", "\n"]
steps: 10
prompts_per_step: 6
eval_samples: 4
max_prompt_tokens: 48
max_new_tokens: 56
lr: 2.0e-5
