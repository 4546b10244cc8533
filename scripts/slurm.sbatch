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
#SBATCH --time=12:00:00
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append

# A requeued job keeps its id, so it finds its own directory and resumes.
srun ringvox fit --run_dir "runs/slurm-$SLURM_JOB_ID" "$@"
status=$?
if ((status == 143)); then  # it saved and stopped for SIGTERM
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
