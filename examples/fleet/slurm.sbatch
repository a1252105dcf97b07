#!/bin/sh
# Each task of the array is one machine: it races to learn a model, and then tunes it. docs/guides/fleet.md has the details.
#
#     sbatch examples/fleet/slurm.sbatch /shared/knowledge.git distilbert/distilgpt2
#
#SBATCH --job-name=metainfer
#SBATCH --array=1-3
#SBATCH --exclusive
#SBATCH --time=06:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu
remote=${1:?give the knowledge repository, and then the model}
model=${2:?give the model after the knowledge repository}

# A task that is requeued keeps its id, so it finds its workspace and resumes, on any node that shares the folder.
machine=slurm-${SLURM_ARRAY_JOB_ID:?submit this file with sbatch}-$SLURM_ARRAY_TASK_ID
export METAINFER_WORKSPACE="${FLEET_FOLDER:-$HOME/.metainfer/fleet}/$machine"

metainfer join "$remote" "$METAINFER_WORKSPACE" --machine-id "$machine"
metainfer learn "$model" ${FLEET_REFERENCE:+--reference "$FLEET_REFERENCE"}
exec metainfer tune "$model" --rounds "${FLEET_ROUNDS:-10}"
