#!/usr/bin/env bash
#SBATCH --job-name=megarl
#SBATCH --nodes=2
#SBATCH --gres=gpu:8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@30
#
# From the checkout, with the environment active. Every node runs the same command.
#   sbatch examples/slurm/multi_node.sbatch runs/72b --config examples/recipes/qwen2.5-72b-grpo.yaml

# shellcheck source=examples/slurm/common.sh
source "${MEGARL_SLURM:-examples/slurm}/common.sh" || exit 2
train "$@"
