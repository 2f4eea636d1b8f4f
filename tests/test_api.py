import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import zsvc
from tests.runtime.jobs import make_image, make_video
from zsvc import schema
from zsvc.errors import ItemError
from zsvc.search.captioner import Captioner


@pytest.fixture(scope="module")
def captioner(tiny):
    with zsvc.FileCaptioner(
        zsvc.load_settings("paper", tiny, batch_size=1, segment_by="window", segment_s=4)
    ) as file_captioner:
        yield file_captioner


def test_every_item_gets_its_rows_in_order_and_a_bad_file_costs_only_its_own(captioner, tmp_path):
    contents = {"a.png": make_image(0), "b.png": make_image(1), "long.mp4": make_video(12), "bad.mp4": b"not a video"}
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    a, b, long, bad = (tmp_path / name for name in contents)
    rows = captioner([a, bad, long, [b, a], tmp_path / "missing.png", []])
    assert [(row.id, row.start_s, bool(row.caption), bool(row.error)) for row in rows] == [
        ("a.png", None, True, False),
        ("bad.mp4", None, False, True),
        *(("long.mp4", start, True, False) for start in (0, 4, 8)),
        ("b.png", None, True, False),
        ("missing.png", None, False, True),
        ("", None, False, True),
    ]
    assert len(rows[5].keyframe_times_s) == 2
    assert captioner(str(a))[0].id == "a.png"


def test_a_row_has_the_columns_of_a_run_and_a_blank_image_has_an_empty_caption(captioner, tmp_path):
    Image.new("RGB", (64, 48)).save(tmp_path / "black.png")
    (row,) = captioner(tmp_path / "black.png")
    assert vars(row).keys() == {*schema.CAPTIONS.names, "error"}
    assert (row.caption, row.error, row.confidence, row.width, row.height) == ("", None, None, 64, 48)
    assert "blank" in row.flags and row.digest


def test_closing_fails_what_is_in_flight_and_leaves_nothing_waiting(tiny):
    service = Captioner(zsvc.load_settings("paper", tiny, sentences=500, batch_size=1))
    futures = [service.submit(str(index), np.zeros((1, 224, 224, 3), np.uint8), [0], False) for index in range(3)]
    service.close()
    assert all(isinstance(future.exception(0), ItemError) for future in futures)


def test_the_api_does_not_import_ray():
    code = "import sys, zsvc; zsvc.caption_files, zsvc.build_bank; print('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
