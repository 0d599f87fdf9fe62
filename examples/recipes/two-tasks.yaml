# Sums and a two-turn game in one run, each with its own reward, limits and held-out rows. Runs on a CPU:
#   python tools/train_rl.py --config examples/recipes/two-tasks.yaml
# Data: python tools/prepare_data.py sums data/sums
model: HuggingFaceTB/SmolLM2-135M-Instruct
out: runs/two-tasks
steps: 10
prompts_per_step: 8
eval_samples: 2
lr: 2.0e-5
tasks:
  - name: sums
    data: data/sums/train.jsonl
    eval_data: data/sums/test.jsonl
    reward: math
    max_prompt_tokens: 64
    max_new_tokens: 12
  - name: colours
    environment: examples/episodes/guessing.py:GuessingGame
    data: examples/data/colours.csv
    eval_data: examples/data/colours_test.csv
    max_turns: 2
    stop: [".", "!", ",", "\n"]
    max_prompt_tokens: 48
    max_new_tokens: 56
