#!/usr/bin/env bash
# Trains on a Slurm cluster, and carries on after pre-emption or the time limit.
#
#   sbatch slurm.sbatch -c seg/semantickitti --data.root ~/data/kitti
#
# Activate the environment first. The arguments go to `ringvox fit`. One task runs for each GPU.
#SBATCH --job-name=ringvox
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=6
#SBATCH --mem=96G
#SBATCH --time=12:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# The warning before the time limit is SIGUSR1, because SIGTERM would also end W&B's service.
# Pre-emption and scancel send SIGTERM to this shell too, which must survive to requeue the job.
# Slurm's PreemptTime tells the two apart: it is N/A after scancel.
trap 'preempted=$(squeue -h -j "$SLURM_JOB_ID" -t all -O PreemptTime)' TERM

# A requeued job keeps its id, so it finds its own directory and resumes. --wait ends the job if
# one task has died. --cpus-per-task is repeated because srun does not always inherit it.
srun --wait=30 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    ringvox fit --run_dir "runs/slurm-$SLURM_JOB_ID" "$@"
status=$?
# Requeue unless the job was cancelled. Exit code 143 means that the run saved and stopped, and
# 138 that SIGUSR1 came before training had begun.
if ((status == 143 || status == 138)) && [[ ${preempted:-} != *N/A* ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
