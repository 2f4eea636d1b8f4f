#!/bin/bash
# Captions on a Slurm allocation. Run it in a checkout, with an active Python 3.14 environment that has
# requirements.lock installed. Every node must see both.
#   sbatch cluster/slurm.sh INPUT RUN [OPTIONS]
# Submitting it again, or a requeue, resumes the run.
#SBATCH --job-name=zsvc
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=1
#SBATCH --mem=64G
#SBATCH --time=12:00:00
#SBATCH --requeue
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
address="${nodes[0]}:$port"
RAY_AUTH_TOKEN=$(python -c "import secrets; print(secrets.token_hex(32))")
export RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0
# requirements.lock does not contain zsvc itself, so the driver and the workers import it from the checkout.
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"

# Ray would otherwise size its object store by the whole machine's memory.
memory_bytes=$((SLURM_MEM_PER_NODE * 1024 * 1024))
ray_options=(
    --block
    "--num-cpus=$SLURM_CPUS_PER_TASK"
    "--object-store-memory=$((memory_bytes * 3 / 10))"
    "--memory=$((memory_bytes * 6 / 10))"
)

start_node() {
    srun --export=ALL --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --nodelist="$1" \
        ray start "${ray_options[@]}" "${@:2}" &
}

wait_for_nodes() {
    for _ in {1..60}; do
        if timeout 60 python -c "
import sys, ray
ray.init('$address')
sys.exit(sum(node['Alive'] for node in ray.nodes()) < $1)" 2>/dev/null; then
            return
        fi
        sleep 5
    done
    echo "Ray did not start on $1 nodes" >&2
    exit 1
}

start_node "${nodes[0]}" --head "--port=$port" --include-dashboard=false
wait_for_nodes 1
for node in "${nodes[@]:1}"; do
    start_node "$node" "--address=$address"
done
wait_for_nodes "${#nodes[@]}"

RAY_ADDRESS=$address python jobs/caption.py "$@"  # Slurm stops the nodes when this script exits
