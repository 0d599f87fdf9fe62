# A verifiers task set and harness, in a virtual environment of their own. Runs on a CPU:
#   uv venv --python .venv/bin/python .venvs/verifiers
#   uv pip install --python .venvs/verifiers -r examples/environments/verifiers/requirements.txt
#   python tools/train_rl.py --config examples/environments/verifiers/recipe.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
python: .venvs/verifiers
agent: examples/environments/verifiers/agent.py:run
out: runs/verifiers
steps: 10
prompts_per_step: 2
max_prompt_tokens: 64
max_new_tokens: 16
lr: 2.0e-5
# Each episode starts the harness as a program, and the first also installs its packages.
episode_concurrency: 8
tool_timeout: 300
