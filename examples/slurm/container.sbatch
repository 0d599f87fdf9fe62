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
# IMAGE is a .sif file for Apptainer; anything else goes to pyxis. MOUNTS adds SOURCE:TARGET pairs, with commas.
#   IMAGE=megarl.sqsh sbatch examples/slurm/container.sbatch runs/72b --config examples/recipes/qwen2.5-72b-grpo.yaml

# shellcheck source=examples/slurm/common.sh
source "${MEGARL_SLURM:-examples/slurm}/common.sh" || exit 2
# What is written outside a mount is lost with the container.
mkdir -p -- "${1:?Give the run folder first, then the training flags}" && out=$(realpath -s -- "$1") || exit 2
# The container has another home, so name the Hugging Face cache as well as mounting it.
export HF_HOME=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}
mounts=$PWD:$PWD,$out:$out
for cache in "$HF_HOME" "${HF_HUB_CACHE:-}" "${HF_DATASETS_CACHE:-}"; do
  [[ -n $cache ]] && mkdir -p -- "$cache" && mounts+=,$cache:$cache
done
mounts+=${MOUNTS:+,$MOUNTS}
if [[ ${IMAGE:?Set IMAGE to a container image with megarl installed} == *.sif ]]; then
  prefix=(apptainer exec --nv --bind "$mounts" --pwd "$PWD" "$IMAGE")
else
  srun_options=(--container-image "$IMAGE" --container-mounts "$mounts" --container-workdir "$PWD")
fi
train "$@"
