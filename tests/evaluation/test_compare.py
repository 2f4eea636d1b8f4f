"""`zsvc compare`: its differences, its pairing and its page."""

from pathlib import Path

import numpy as np
import pytest

from testkit.stored_runs import make_row, write_run, write_video
from tests.evaluation.corpora import make_corpus, read_items, run_command
from zsvc import ZsvcError, compare_runs, evaluate_captions

CAPTIONS, REFERENCES = make_corpus(60)
DEGRADED = CAPTIONS | dict.fromkeys(list(CAPTIONS)[:20], "Nothing much.")


def write_captions(directory, captions, **options):
    return write_run(directory, [make_row(item_id, text) for item_id, text in captions.items()], **options)


def test_the_differences_are_those_of_the_runs_own_scores_with_a_paired_interval(tmp_path):
    run_a = write_captions(tmp_path / "a", CAPTIONS, references=REFERENCES)
    run_b = write_captions(tmp_path / "b", DEGRADED, references=REFERENCES)
    result = compare_runs(run_a, run_b, metrics="bleu4,cider", rows=5, thumbnails=False)
    assert not list(tmp_path.glob("*/scores"))

    scores_a, scores_b = (evaluate_captions(run, metrics="bleu4,cider") for run in (run_a, run_b))
    for row in result.differences:
        assert (row.value_a, row.value_b) == pytest.approx((scores_a.values[row.metric], scores_b.values[row.metric]))
        assert (row.difference, row.verdict) == (pytest.approx(row.value_b - row.value_a), "worse")
    items_a, items_b = map(read_items, (scores_a, scores_b))
    changes = {item_id: items_b[item_id]["cider"] - items_a[item_id]["cider"] for item_id in CAPTIONS}
    standard_error = np.std(list(changes.values())) / len(changes) ** 0.5
    assert np.ptp(result.differences[1].interval) == pytest.approx(2 * 1.96 * standard_error, rel=0.15)
    assert [change.id for change in result.changes] == sorted(changes, key=changes.get)[:5]
    assert (result.paired_count, result.changed_count) == (60, 20)


def test_a_run_compared_with_itself_has_no_difference(tmp_path, capsys):
    run = write_captions(tmp_path, CAPTIONS, references=REFERENCES)
    assert run_command("compare", run, run, "--metrics", "supported") == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split()[3:] == ["+0.0000", "+0.0000", "to", "+0.0000", "60"]
    assert lines[-2:] == ["0 of 60 paired items have a different caption.", f"The page is {run}/comparison.html"]


def test_only_items_with_the_same_id_and_media_are_paired_and_a_failure_scores_0(tmp_path):
    rows_a = [make_row(item_id, digest="old") for item_id in ("same", "replaced", "failed", "removed")]
    rows_b = [make_row("same", digest="old"), make_row("replaced", "A cat.", digest="new"), make_row("added")]
    references = {item_id: ["a dog runs"] for item_id in ("same", "replaced", "failed", "removed", "added")}
    run_a = write_run(tmp_path / "a", rows_a, references=references)
    run_b = write_run(tmp_path / "b", rows_b, [("failed", "decode", "broken")], settings={"method": "vlm"})
    result = compare_runs(run_a, run_b, metrics="supported", thumbnails=False)
    supported = result.differences[0]
    assert (supported.item_count, supported.value_a, supported.value_b) == (2, 1, 0.5)
    assert [change.id for change in result.changes] == ["failed"]
    assert [warning.split()[-1] for warning in result.warnings] == ["removed.", "added.", "replaced.", 'data".']


def test_the_page_shows_both_captions_as_text_beside_the_frames_that_still_exist(tmp_path, browser_page):
    video = write_video(tmp_path / "clip.mp4")
    markup = "<img src=x onerror=alert(1)>"
    references = {"present": ["a dog runs"], "missing": ["a dog runs"], "equal": ["a dog runs"]}
    rows_a = [make_row("present", uri=video), make_row("missing", markup), make_row("equal")]
    rows_b = [make_row("present", "A cat."), make_row("missing"), make_row("equal")]  # only A has the media
    run_a = write_run(tmp_path / "a", rows_a, references=references)
    result = compare_runs(run_a, write_run(tmp_path / "b", rows_b), metrics="supported")

    page = browser_page
    page.goto(Path(result.page_url).as_uri())
    assert page.locator("tr[data-metric=supported] td").all_inner_texts()[:3] == ["0.667", "0.667", "+0.000"]
    assert page.locator(".card .id").all_inner_texts() == ["present", "missing"]
    assert page.locator("#losses .caption").all_inner_texts() == ["A dog runs.", "A cat."]
    assert (
        page.locator("#losses img").evaluate_all("images => images.map(image => image.naturalWidth > 0)") == [True] * 2
    )
    assert page.locator("#gains .caption").all_inner_texts() == [markup, "A dog runs."]
    assert page.locator("#gains img").count() == 0 and "No thumbnail" in page.inner_text("#gains")


@pytest.mark.parametrize(
    ("captions_b", "options", "message"),
    [
        ({"other": "A dog."}, {}, "no item in common"),
        (CAPTIONS, {"metrics": "vocabulary"}, "no paired difference"),
        (CAPTIONS, {"metrics": "cider"}, "no reference captions"),
        (CAPTIONS, {"rows": -1}, "--rows must be"),
        (CAPTIONS, {"output": "notes.html"}, "exists and is not a report"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_refused(tmp_path, monkeypatch, captions_b, options, message):
    monkeypatch.chdir(tmp_path)
    Path("notes.html").write_text("mine")
    with pytest.raises(ZsvcError, match=message):
        compare_runs(write_captions(tmp_path / "a", CAPTIONS), write_captions(tmp_path / "b", captions_b), **options)
    assert Path("notes.html").read_text() == "mine"
    assert not list(tmp_path.glob("*/comparison.html"))
