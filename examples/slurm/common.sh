# shellcheck shell=bash
# Shared by the templates beside it, which call:  train RUN_FOLDER [FLAG...]
# A recipe's `method`, or --method, makes the job supervised training, DPO or a reward model's.
# With --doctor among the flags, it runs `megarl doctor --train` once in place of the job.
# A template may first set `srun_options`, and `prefix`, a command that goes before torchrun.

MARGIN_SECONDS=${MARGIN_SECONDS:-120}  # the run stops this long before the time limit
MAX_STALLS=${MAX_STALLS:-3}            # allocations in a row that may end without a new checkpoint
SHUTDOWN_SECONDS=${SHUTDOWN_SECONDS:-7200}  # how long torchrun lets the ranks save after TERM, if Slurm does

# Prints what a run has kept: its newest checkpoint, and DPO's reference log-probs, which come before the first.
kept_work() {
  find "$1/checkpoints" -maxdepth 1 -name 'step_*' ! -name '*.*' 2>/dev/null | sort | tail -n 1
  find "$1/reference" -name '*.bin' -exec cksum {} + 2>/dev/null | sort
}

requeue() {
  local out=$1 before=$2 stalls=0
  if [[ ! -e $out/status ]]; then  # no allocation has got as far as making the run folder, so none can count there
    stalls=$((${SLURM_RESTART_COUNT:-0} + 1))
  elif [[ $(kept_work "$out") == "$before" ]]; then
    stalls=$(($(cat "$out/.stalls-$SLURM_JOB_ID" 2>/dev/null || echo 0) + 1))
  fi
  if ((stalls >= MAX_STALLS)); then
    echo "Not requeueing: no new checkpoint in $stalls allocations. Raise --time, or look for the cause above." >&2
    exit 1
  fi
  [[ -e $out/status ]] && echo "$stalls" >"$out/.stalls-$SLURM_JOB_ID"
  echo "Requeueing job $SLURM_JOB_ID."
  scontrol requeue "$SLURM_JOB_ID"
  exit
}

# Starts `megarl COMMAND FLAG...` on every node, in the background.
start_ranks() {
  local first address
  first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
  address=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')  # node names need not resolve

  # Compile caches on a shared file system are slow, and nodes corrupt each other's.
  local cache=${SLURM_TMPDIR:-/tmp}/megarl-$UID
  export VLLM_CACHE_ROOT=$cache/vllm TRITON_CACHE_DIR=$cache/triton TORCHINDUCTOR_CACHE_DIR=$cache/inductor
  export FLASHINFER_WORKSPACE_BASE=$cache/flashinfer
  export OMP_NUM_THREADS=1  # megarl gives each rank its share of the cores itself

  # shellcheck disable=SC2016,SC2154  # the node's shell expands its own rank; the templates set the arrays
  srun --ntasks-per-node 1 --cpus-per-task "${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" --kill-on-bad-exit "${srun_options[@]}" "${prefix[@]}" \
    bash -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-$SLURM_GPUS_ON_NODE}" \
    --master-addr "$address" --master-port $((20000 + SLURM_JOB_ID % 10000)) --shutdown-timeout "$SHUTDOWN_SECONDS" \
    -m megarl "$@" &
}

train() {
  local out=${1:?Give the run folder first, then the training flags}
  shift
  if [[ $out == -* ]]; then
    echo "Give the run folder first, then the training flags." >&2
    exit 2
  fi
  local flag others=()
  for flag; do
    [[ $flag == --doctor ]] || others+=("$flag")
  done
  if ((${#others[@]} < $#)); then
    start_ranks doctor --train "${others[@]}" --out "$out"
    wait $!
    exit
  fi

  local end before stamp status deadline=()
  end=$(SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o %e)
  [[ $end =~ ^[0-9]+$ ]] && deadline=(--deadline $((end - MARGIN_SECONDS)))
  before=$(kept_work "$out")
  stamp=$(stat -c '%i %y' "$out/status" 2>/dev/null)

  # torchrun exits with 1 for every failure. So a rank creates this file after an error, and the run keeps a status.
  export MEGARL_ERROR_FILE=$PWD/.megarl-error-$SLURM_JOB_ID

  # USR1 reaches this shell alone, just before the limit, if the run has not stopped by then.
  trap 'requeue "$out" "$before"' USR1
  # After TERM the ranks save, which this shell must outlive. Slurm itself requeues a job that it preempts.
  trap 'wait; rm -f "$MEGARL_ERROR_FILE"; exit 143' TERM
  start_ranks train "${deadline[@]}" "$@" --out "$out"
  wait $!
  local code=$?

  status=$(cat "$out/status" 2>/dev/null)
  [[ $(stat -c '%i %y' "$out/status" 2>/dev/null) == "$stamp" ]] && status=unchanged
  [[ -e $MEGARL_ERROR_FILE ]] && rm -f "$MEGARL_ERROR_FILE" && status=failed
  if [[ $status == finished || $status == failed || ($status == unchanged && $code == 0) ]]; then
    exit "$code"
  fi
  requeue "$out" "$before"  # paused, or killed at any time from the start
}
