#!/usr/bin/env bash
# Runs one insonify command on a Ray cluster made of the job's nodes. From the root of a checkout:
#   sbatch --nodes=8 --gres=none deploy/slurm.sh generate scattering -n 100000 -o data/scattering
#   sbatch --gres=gpu:4 deploy/slurm.sh train data/scattering --name thesis --preset thesis
# From another folder, set INSONIFY_CHECKOUT.
#SBATCH --job-name=insonify
#SBATCH --dependency=singleton
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --gres=gpu:1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -euo pipefail

work='' out_of_time=''
trap 'out_of_time=yes; if [ -n "$work" ]; then kill -TERM "$work" || true; fi' USR1

run=${INSONIFY_CHECKOUT:-$SLURM_SUBMIT_DIR}/run
port=$((20000 + SLURM_JOB_ID % 10000))
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
RAY_ADDRESS=$(hostname):$port
export RAY_AUTH_TOKEN RAY_ADDRESS INSONIFY_OFFLINE=1
"$run" exec true

trap 'jobs -p | xargs --no-run-if-empty kill 2>/dev/null; wait' EXIT

# A trapped signal cuts `wait` short, so wait again until the command has saved its work.
finish() {
  "$run" "$@" &
  work=$!
  if [ -n "$out_of_time" ]; then kill -TERM "$work"; fi
  until wait "$work"; do
    local status=$?
    if ! kill -0 "$work" 2>/dev/null; then return "$status"; fi
  done
}

log=slurm-$SLURM_JOB_ID-ray.out
"$run" head --port "$port" &>>"$log" &
if ((SLURM_JOB_NUM_NODES > 1)); then
  others=$((SLURM_JOB_NUM_NODES - 1))
  srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --whole --export=ALL \
    --mpi=none --no-kill --kill-on-bad-exit=0 --wait=0 --quiet \
    "$run" join "$RAY_ADDRESS" &>>"$log" &
fi

status=0
finish nodes --wait "$SLURM_JOB_NUM_NODES" && finish "$@" || status=$?
# Other commands would start from the beginning, and meet the limit again.
if ((status != 0)) && [[ -n $out_of_time && $1 =~ ^(generate|train|tune)$ ]]; then
  if ((SECONDS < 30)); then
    echo "Error: The job is told to stop five minutes before its limit: give it a longer --time."
    exit 1
  fi
  echo "The time limit is near: job $SLURM_JOB_ID goes back in the queue, and will resume."
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
