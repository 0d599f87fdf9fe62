# An OpenEnv server and its client, in a virtual environment of their own. Runs on a CPU:
#   uv venv --python .venv/bin/python .venvs/openenv
#   uv pip install --python .venvs/openenv -r examples/environments/openenv/requirements.txt
#   .venvs/openenv/bin/python examples/environments/openenv/server.py &
#   python tools/train_rl.py --config examples/environments/openenv/recipe.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
python: .venvs/openenv
environment: examples/environments/openenv/environment.py:Session
out: runs/openenv
stop: [".", "!", "\n"]
steps: 10
prompts_per_step: 4
max_prompt_tokens: 64
max_new_tokens: 128
lr: 2.0e-5
