"""cluster/slurm.sh, with shell scripts instead of Slurm's programs."""

import os
import subprocess
import sys

from testkit.servers import ROOT


def run_slurm_script(directory, srun_script, python_script):
    scripts = {"scontrol": r"printf 'node1\nnode2\n'", "srun": srun_script, "python": python_script}
    for name, script in scripts.items():
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)
    environment = {
        "PATH": f"{directory}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_CPUS_PER_TASK": "2",
        "SLURM_MEM_PER_NODE": "1024",
    }
    return subprocess.check_output(["bash", "cluster/slurm.sh", "in", "out"], cwd=ROOT, env=environment, text=True)


def test_the_script_makes_zsvc_importable_on_the_nodes_and_the_driver(tmp_path):
    # -S -P omit site-packages and the working directory, as if zsvc were not installed.
    print_location = f"{sys.executable} -S -P -c 'import zsvc; print(zsvc.__file__)'"
    output = run_slurm_script(tmp_path, print_location, f'if [ "$1" = jobs/caption.py ]; then {print_location}; fi')
    assert output.count(str(ROOT / "zsvc/__init__.py")) == 3


def test_the_script_starts_a_head_and_a_node_that_joins_it(tmp_path):
    from ray.scripts.scripts import cli

    output = run_slurm_script(tmp_path, 'echo "$@"', "true")
    options = []
    for line in sorted(output.splitlines()):
        name, *arguments = line.partition(" ray ")[2].split()
        options.append(cli.commands[name].make_context(name, arguments).params)
    head, node = options
    assert head["head"] and node["address"] == f"node1:{head['port']}"
