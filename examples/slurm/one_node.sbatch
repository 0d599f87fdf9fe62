#!/usr/bin/env bash
#SBATCH --job-name=megarl
#SBATCH --nodes=1
#SBATCH --gres=gpu:8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@30
#
# From the checkout, with the environment active:
#   sbatch examples/slurm/one_node.sbatch runs/7b --config examples/recipes/qwen2.5-7b-math.yaml

# shellcheck source=examples/slurm/common.sh
source "${MEGARL_SLURM:-examples/slurm}/common.sh" || exit 2
train "$@"
