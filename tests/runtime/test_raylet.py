"""A real job is watched with `get_status` until its raylet is killed."""

from tests.runtime.jobs import count_rows, find_descendants, make_image, make_options, start_caption_job
from zsvc import get_status


def test_a_job_reports_its_stages_and_stops_when_its_raylet_is_killed(tiny, tmp_path):
    run = tmp_path / "run"
    (tmp_path / "media").mkdir()
    image = make_image(0)
    for index in range(500):
        (tmp_path / f"media/{index}.png").write_bytes(image)
    options = make_options(**tiny, max_tokens=2, commit_interval_s=0.2, batch_size=2)
    with start_caption_job(tmp_path, tmp_path / "media", run, *options) as job:
        job.wait_until(lambda: count_rows(run) and get_status(run)["stages"])
        status = get_status(run)
        (raylet,) = [process for process in find_descendants(job.pid, "raylet") if process.name() == "raylet"]
        raylet.kill()
        assert job.wait() == 1
    assert (status["status"], status["state"]) == ("running", "captioning")
    assert status["stages"].keys() == {"decode", "model"}
    assert "raylet on this machine" in job.output and "Traceback" not in job.output
    status = get_status(run)
    assert status["status"] == "stopped" and "raylet" in status["stop_reason"]
    assert status["counts"]["rows"] == len(count_rows(run))
