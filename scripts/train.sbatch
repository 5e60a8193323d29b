#!/usr/bin/env bash
# sbatch [-N2] [--gres=gpu:8] [--time=12:00:00] scripts/train.sbatch recipe=... [key=value ...]
# Activate Retort's environment first. sbatch's own options override those below. docs/clusters.md has the rest.
#SBATCH --job-name=retort
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-gpu=4
#SBATCH --mem-per-gpu=32G
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
STOPPED=75
MOST_REQUEUES=${MOST_REQUEUES:-100} # a job too short to get anywhere would else go round for ever

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
MASTER_ADDR=${MASTER_ADDR:-$(scontrol show node "$first_node" | grep -oP 'NodeAddr=\K\S+')}
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))} RETORT_NODES=$SLURM_JOB_NUM_NODES

warned=false
trap 'warned=true; kill -USR1 "${step-}"' USR1
trap : TERM # the tasks get it too, and need this shell to live until they have saved

# One task a node, which gets all of the node's allocation and starts a rank for each GPU.
# shellcheck disable=SC2016
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --whole --wait=120 \
  bash -c 'RETORT_NODE=$SLURM_NODEID exec python -m train "$@"' retort "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done # a signal cuts a wait short
wait "$step"
code=$?

# A warning that comes before the ranks are up kills them, and they exit with its number.
if ((code == STOPPED)) || { $warned && ((code > 128)); }; then
  if ((${SLURM_RESTART_COUNT:-0} >= MOST_REQUEUES)); then
    echo "Requeued $MOST_REQUEUES times already. Submit the job again to go on." >&2
  elif [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then # not cancelled
    scontrol requeue "$SLURM_JOB_ID"
  fi
fi
exit "$code"
