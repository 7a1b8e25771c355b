#!/bin/bash
# sbatch --nodes 4 docker/slurm.sh JOB.yaml DIR [COMMAND...]
# One host a node, with DIR on a file system that they share. Submitted again, the job resumes.
#SBATCH --job-name=reknit
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --signal=B:TERM@120
set -eu

job=$1 dir=$2
shift 2
export REKNIT_HOSTS=1 REKNIT_MEMBERSHIP_EXPECTED_HOSTS=$SLURM_JOB_NUM_NODES
export REKNIT_NETWORK_LISTEN=0.0.0.0
export REKNIT_NETWORK_PORT=${REKNIT_NETWORK_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export REKNIT_NETWORK_SECRET_FILE=$dir/secret
mkdir -p "$dir"
[ -s "$dir/secret" ] || (umask 077 && head -c 32 /dev/urandom | base64 >"$dir/secret")

# This node starts the job, which waits for the others to join. They keep their logs under runs/.
reknit run "$job" --dir "$dir" -- "$@" &
first=$!
others=$((SLURM_JOB_NUM_NODES - 1))
if [ "$others" -gt 0 ]; then
    srun --nodes "$others" --ntasks "$others" --exclude "$SLURMD_NODENAME" \
        --no-kill --kill-on-bad-exit=0 --wait=0 \
        reknit run "$job" --join "$SLURMD_NODENAME:$REKNIT_NETWORK_PORT" -- "$@" &
fi

# Only this shell is warned of the time limit: Slurm would signal a trainer's data loaders too.
trap 'kill "$first"' TERM
status=0
wait "$first" || wait "$first" || status=$? # the signal ends the first wait
wait
exit "$status"
