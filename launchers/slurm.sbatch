#!/usr/bin/env bash
# sbatch launchers/slurm.sbatch RECIPE [--key value ...], from a checkout on a shared disk, after `make setup`.
# sbatch launchers/slurm.sbatch caption MODEL --data SOURCE --output FILE, and likewise evaluate.
# Slurm sends SIGTERM five minutes before the time limit, and the run saves. Submit it again to go on;
# a job that is pre-empted is put back in the queue by itself.
#SBATCH --job-name=paracap
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240  # Seconds that torchrun lets the processes take to save.
program=(run_captioning.py)
if [[ $1 == caption || $1 == evaluate ]]; then program=(-m paracap); fi
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# From Slurm 22.05 to 23.11, srun does not inherit --cpus-per-task.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" .venv/bin/torchrun --nnodes "$SLURM_NNODES" --nproc_per_node gpu \
  --rdzv_backend c10d --rdzv_id "$SLURM_JOB_ID" --rdzv_endpoint "$first_node:29500" \
  "${program[@]}" "$@"
