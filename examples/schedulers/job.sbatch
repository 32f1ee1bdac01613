#!/bin/sh
# sbatch job.sbatch ./train --epochs 3
#SBATCH --job-name=rankwise
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=10

# Through PMI, the ranks find each other with no address, port or secret from you.
exec srun --mpi=pmi2 --kill-on-bad-exit "$@"
