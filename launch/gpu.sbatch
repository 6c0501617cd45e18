#!/usr/bin/env bash
# Runs eov on a Slurm cluster, one task for each GPU. Submit it with the environment of eov active:
#
#   sbatch --nodes=4 launch/gpu.sbatch train 2b --workdir /shared/run --data /shared/records
#   bash launch/gpu.sbatch --dry-run train 2b ...
#
# SIGTERM five minutes before the time limit leaves a checkpoint, and a preempted job is queued again.
#SBATCH --job-name=eov
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

perform=()
if [[ ${1:-} == --dry-run ]]; then
  perform=(printf '%q ')
  trap echo EXIT
  shift
fi
if (($# == 0)); then
  echo 'error: give the arguments of eov, such as: train 2b --workdir /shared/run' >&2
  exit 1
fi
# JAX takes three quarters of a GPU's memory by default; `eov plan` counts on nine tenths.
export XLA_PYTHON_CLIENT_MEM_FRACTION=${XLA_PYTHON_CLIENT_MEM_FRACTION:-0.9}
"${perform[@]}" srun --kill-on-bad-exit=1 eov "$@" --distributed
