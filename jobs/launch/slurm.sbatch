#!/bin/bash
# sbatch jobs/launch/slurm.sbatch paper1 --set images.path=/data/imagenet --out /scratch/$USER/paper1
# Submit it from an environment that has advsweep. A requeued job resumes.
#SBATCH --job-name=advsweep
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --no-kill
#SBATCH --signal=B:TERM@60
set -euo pipefail

export RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token
RAY_AUTH_TOKEN="$(python -c 'import secrets; print(secrets.token_hex(32))')"
export RAY_AUTH_TOKEN
address="${HEAD_IP:-$(hostname --ip-address | cut -d' ' -f1)}:${HEAD_PORT:-6379}"
own=(--num-cpus "$SLURM_CPUS_PER_TASK" --disable-usage-stats)

ray start --head --node-ip-address "${address%:*}" --port "${address#*:}" --include-dashboard false "${own[@]}"
if ((SLURM_JOB_NUM_NODES > 1)); then
    others=$((SLURM_JOB_NUM_NODES - 1))
    # In some versions of Slurm, srun does not inherit --cpus-per-task, and would hold each node's workers to one CPU.
    srun --nodes "$others" --ntasks "$others" --cpus-per-task "$SLURM_CPUS_PER_TASK" --exclude "$SLURMD_NODENAME" \
        --no-kill --kill-on-bad-exit=0 --wait 0 \
        ray start --address "$address" --block "${own[@]}" &
fi

# With exec, Slurm's warning signal reaches the driver, which saves every running cell.
exec sweep run "$@" --address "$address"
