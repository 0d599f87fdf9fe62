# reasoning-gym's problems and its scoring, in a virtual environment of their own. Runs on a CPU:
#   uv venv --python .venv/bin/python .venvs/reasoning_gym
#   uv pip install --python .venvs/reasoning_gym -r examples/environments/reasoning_gym/requirements.txt
#   python tools/train_rl.py --config examples/environments/reasoning_gym/recipe.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
python: .venvs/reasoning_gym
environment: examples/environments/reasoning_gym/environment.py:Problem
data: examples/environments/reasoning_gym/datasets.jsonl
out: runs/reasoning_gym
system_prompt: Reply with only the answer, between <answer> and </answer>.
steps: 10
prompts_per_step: 4
max_prompt_tokens: 128
max_new_tokens: 40
lr: 2.0e-5
