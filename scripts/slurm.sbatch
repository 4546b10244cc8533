#!/usr/bin/env bash
# Trains on a Slurm cluster, and carries on after pre-emption or the time limit.
#
#   sbatch scripts/slurm.sbatch -c seg/semantickitti --data.root ~/data/kitti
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

# Pre-emption signals this shell too, which must live to requeue the job. So does scancel. The
# warning before the time limit is USR1, since W&B's service outlives that, but never TERM.
trap 'preempted=$(squeue -h -j "$SLURM_JOB_ID" -t all -O PreemptTime)' TERM

# A requeued job keeps its id, so it finds its own directory and resumes. --wait ends the job if
# one task has died, and srun does not always inherit --cpus-per-task.
srun --wait=30 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    ringvox fit --run_dir "runs/slurm-$SLURM_JOB_ID" "$@"
status=$?
# It saved and stopped, or USR1 came before it had begun; and it was not cancelled.
if ((status == 143 || status == 138)) && [[ ${preempted:-} != *N/A* ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
