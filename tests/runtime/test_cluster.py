"""`ray job submit`, as the manual prints it, to a head and nodes on loopback."""

import re
import shlex
from collections import Counter

import pytest

from testkit.servers import ROOT, kill_process_tree
from tests.runtime.jobs import count_rows, find_descendants, make_image, make_options, read_errors, start_job
from zsvc.store import files

DOCUMENTED_COMMAND = re.search(r"^ray job submit .*", (ROOT / "docs/cluster.md").read_text(), re.MULTILINE)[0]
IDS = [f"{index}.png" for index in range(30)]


@pytest.fixture(scope="module")
def node(cluster):
    return cluster.add_node(num_cpus=2)


@pytest.fixture
def submit(cluster, node, bucket, tiny, tmp_path):
    for index, id in enumerate(IDS):
        files.write_bytes(f"{bucket}/clips/{id}", make_image(index))

    def submit_job(command=DOCUMENTED_COMMAND, **settings):
        arguments = shlex.split(command.replace("s3://my-bucket", bucket))
        return start_job(tmp_path, [*arguments, *make_options(**tiny, **settings)], cwd=ROOT, env=cluster.environment)

    return submit_job


def test_gpus_that_the_cluster_cannot_get_are_refused(submit):
    with submit(device="cuda") as job:
        assert job.wait() == 1 and "needs a GPU" in job.output and "Traceback" not in job.output


def test_a_run_in_the_copy_that_ray_deletes_is_refused(submit):
    with submit(DOCUMENTED_COMMAND.replace("s3://my-bucket/runs", "runs")) as job:
        assert job.wait() == 1 and "Give an absolute path or a URL" in job.output


def test_a_submitted_job_outlives_the_node_that_holds_its_actors(submit, bucket, cluster, node):
    run = f"{bucket}/runs/first"
    with submit(max_tokens=6, commit_interval_s=0.2, batch_size=2) as job:
        job.wait_until(lambda: count_rows(run))
        (search_actor,) = find_descendants(node.pid, "(Search)")
        assert "working_dir_files" in search_actor.cwd()
        kill_process_tree(node.pid)
        assert len(count_rows(run)) < len(IDS)
        cluster.add_node(num_cpus=2)
        assert job.wait() == 0, job.output
    assert count_rows(run) == Counter((id, 0) for id in IDS) and read_errors(run) == {}
    assert "Captioned 30 of 30 items, 0 failed" in job.output
    assert "Traceback" not in job.output and "constructor arguments" not in job.output
