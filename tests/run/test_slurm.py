"""The shipped templates. The slow test needs root and Debian's slurmctld, slurmd, slurm-client and munge."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.offline_runs import offline_job
from tests.support.ranks import ROOT, own_network
from tests.support.runs import lines

CLUSTER = """
cat >"$DIR/slurm.conf" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$DIR/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
StateSaveLocation=$DIR
SlurmctldPidFile=$DIR/controller.pid
SlurmdSpoolDir=$DIR/%n
SlurmdPidFile=$DIR/%n.pid
SlurmdParameters=config_overrides
SelectType=select/cons_tres
GresTypes=gpu
NodeName=n[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[16818-16819] CPUs=8 Gres=gpu:8 RealMemory=1000000
PartitionName=all Nodes=ALL Default=YES
END
touch "$DIR"/gpu{0..7} && mkdir "$DIR"/n{1,2} && echo "Name=gpu File=$DIR/gpu[0-7]" >"$DIR/gres.conf"
head -c 128 /dev/urandom >"$DIR/key" && chmod 400 "$DIR/key"
export SLURM_CONF=$DIR/slurm.conf
ip addr add 127.0.0.2/8 dev lo
trap 'scancel 1; kill $(jobs -p); wait' EXIT
munged -F --force --key-file "$DIR/key" --socket "$DIR/munge.sock" --pid-file "$DIR/munge.pid" --seed-file "$DIR/seed" &
sleep 1
slurmctld -D &
slurmd -D -N n1 &
slurmd -D -N n2 &
sleep 3
sbatch --time 3 --output "$DIR/job.out" examples/slurm/multi_node.sbatch "$DIR/run" --config "$DIR/recipe.yaml" || exit
for _ in $(seq 600); do
  state=$(squeue -h -j 1 -t all -o %T)
  # As at a preemption, Slurm sends TERM to everything, in the rollout that follows step 1.
  [[ ! -e $DIR/preempted ]] && grep -qs '^step 1/' "$DIR/job.out" && touch "$DIR/preempted" && scontrol requeue 1
  # Slurm holds a requeued job for two minutes. Starting it at once would meet its own revoked credential.
  [[ $state == PENDING ]] && sleep 3 && scontrol update JobId=1 StartTime=now
  [[ $state =~ COMPLETED|FAILED|TIMEOUT|CANCELLED ]] && break
  sleep 1
done
scontrol show job 1
"""
SLOW_REWARD = """
import time

def slow(completion_ids):
    time.sleep(5)
    return [sum(ids) % 7 for ids in completion_ids]
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("slurmctld") or os.geteuid() != 0, reason="needs root and Slurm")
def test_two_nodes_are_preempted_hit_the_time_limit_and_finish(job, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_REWARD)
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(job(pp=2, steps=8, reward=f"{tmp_path}/slow.py:slow")))
    environment = {"DIR": str(tmp_path), "RANKS_PER_NODE": "1", "MARGIN_SECONDS": "135", "MEGARL_THREADS": "1"}
    environment |= {
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_HOST_IP": "127.0.0.1",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    result = subprocess.run(
        ["bash", "-c", CLUSTER],
        cwd=ROOT,
        env=os.environ | environment,
        preexec_fn=own_network,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert (tmp_path / "job.out").exists(), result.stderr
    output = (tmp_path / "job.out").read_text()
    print(result.stdout, result.stderr)
    assert "JobState=COMPLETED" in result.stdout and "Restarts=0" not in result.stdout, output
    assert (
        "stopped before the deadline" in output and "Saved step 1." in output and "resuming after step 1" in output
    ), output
    assert [row["step"] for row in lines(tmp_path / "run" / "metrics.jsonl")] == list(range(1, 9))
    assert (tmp_path / "run" / "hf" / "model.safetensors").exists()


@pytest.mark.parametrize("template", ["one_node", "multi_node", "container"])
@pytest.mark.parametrize(("ending", "requeues"), [("finished", 0), ("failed", 0), ("paused", 2), ("running", 2)])
def test_what_is_requeued(tmp_path, template, ending, requeues):
    """Slurm's commands are shell functions here. No checkpoint ever appears, so the third try is the last."""
    (tmp_path / "status").write_text("paused\n")
    script = f"""
    srun() {{ echo {ending} >{tmp_path}/new; mv {tmp_path}/new {tmp_path}/status; }}
    scontrol() {{ echo "NodeAddr=127.0.0.1 $1"; }}
    squeue() {{ echo 2000000000; }}
    export -f srun scontrol squeue
    export SLURM_JOB_ID=1 IMAGE=megarl.sif
    for _ in 1 2 3; do bash examples/slurm/{template}.sbatch {tmp_path} --steps 1; done
    """
    assert (
        subprocess.run(["bash", "-c", script], cwd=ROOT, capture_output=True, text=True).stdout.count(" requeue")
        == requeues
    )


@pytest.mark.parametrize(("kept", "requeues"), [("echo more >>", 4), ("touch", 3)])
def test_new_reference_logprobs_count_as_progress(tmp_path, kept, requeues):
    """DPO may take several allocations to reach its first step. Only the first of these makes the file."""
    (tmp_path / "reference" / "data").mkdir(parents=True)
    script = f"""
    srun() {{ {kept} {tmp_path}/reference/data/key.bin; echo paused >{tmp_path}/status; }}
    scontrol() {{ echo "NodeAddr=127.0.0.1 $1"; }}
    squeue() {{ echo 2000000000; }}
    export -f srun scontrol squeue
    export SLURM_JOB_ID=1
    for _ in 1 2 3 4; do bash examples/slurm/one_node.sbatch {tmp_path} --method dpo; done
    """
    output = subprocess.run(["bash", "-c", script], cwd=ROOT, capture_output=True, text=True).stdout
    assert output.count(" requeue") == requeues


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sft", "dpo", "rm"])
def test_a_template_runs_each_method(model, tmp_path, method):
    """The doctor, an allocation that is already at its end, and the one after it. Only Slurm's commands are stubs."""
    settings = offline_job(tmp_path, method, model())
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(settings))
    script = """
    srun() { while [[ $1 != bash ]]; do shift; done; "$@"; }
    scontrol() { echo "NodeAddr=127.0.0.1 $1"; }
    squeue() { echo $END; }
    export -f srun scontrol squeue
    export SLURM_JOB_ID=1 SLURM_NODEID=0 SLURM_JOB_NUM_NODES=1 SLURM_CPUS_ON_NODE=1 RANKS_PER_NODE=1
    submit() { bash $MEGARL_SLURM/one_node.sbatch run --config recipe.yaml "$@"; }
    submit --doctor && END=$(($(date +%s) + 121)) submit && cat run/status && END=$(($(date +%s) + 9999)) submit
    """
    environment = {"MEGARL_SLURM": f"{ROOT}/examples/slurm", "PYTHONPATH": str(ROOT), "SLURM_TMPDIR": str(tmp_path)}
    environment |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-c", script],
        cwd=tmp_path,
        env=os.environ | environment,
        preexec_fn=own_network,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0 and f"--method {method}" in done.stdout, done.stdout + done.stderr
    assert done.stdout.count(" requeue\n") == 1 and "\npaused\n" in done.stdout, done.stdout
    assert [row["step"] for row in lines(tmp_path / "run" / "metrics.jsonl")] == [1, 2, 3]
    assert (tmp_path / "run" / "status").read_text().strip() == "finished"


@pytest.mark.parametrize(("rank", "requeues"), [("kill -KILL $$", 2), (f"{sys.executable} -m megarl train stray", 0)])
def test_a_rank_that_ends_before_there_is_a_run_folder(tmp_path, rank, requeues):
    """Killed, it is requeued; refused, it is not. torchrun exits with 1 after either."""
    script = f"""
    srun() {{ echo "$@"; bash -c '{rank}'; return 1; }}
    scontrol() {{ echo "NodeAddr=127.0.0.1 $1"; }}
    squeue() {{ echo 2000000000; }}
    export -f srun scontrol squeue
    export SLURM_JOB_ID=1 MEGARL_SLURM={ROOT}/examples/slurm PYTHONPATH={ROOT}
    for count in {"0 1 2" if requeues else "0"}; do
      SLURM_RESTART_COUNT=$count bash $MEGARL_SLURM/one_node.sbatch run --steps 1
    done
    """
    output = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True).stdout
    assert output.count(" requeue") == requeues and "--shutdown-timeout 7200" in output
    assert not os.listdir(tmp_path)
