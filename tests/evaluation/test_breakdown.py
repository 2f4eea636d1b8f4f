"""Scores by subset, row checked against scoring only that subset."""

from pathlib import Path

import pyarrow as pa
import pytest
from PIL import Image

from testkit.stored_runs import make_row, write_run, write_splits
from tests.evaluation.corpora import FAST_METRICS, make_corpus, read_summary_rows, write_json
from zsvc import ZsvcError, evaluate_captions
from zsvc.evaluation.breakdown import read_frequency
from zsvc.evaluation.display import describe_scores
from zsvc.splits.table import Splits

CAPTIONS, REFERENCES = make_corpus(30)
TEXTS = [(item_id, text) for item_id, texts in REFERENCES.items() for text in texts]
PAIR_COUNTS = [(0, 0, 1, 50, 2, 7, None)[number % 7] for number in range(len(TEXTS))]
ZERO_SHOT_TEXTS = [text for text, count in zip(TEXTS, PAIR_COUNTS, strict=True) if count == 0]
ROWS = [make_row(f"{item_id}.mp4", caption) for item_id, caption in CAPTIONS.items()]


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    return write_splits(tmp_path_factory.mktemp("splits"), TEXTS, PAIR_COUNTS)


@pytest.fixture(scope="module")
def full_evaluation(splits, tmp_path_factory):
    run = write_run(tmp_path_factory.mktemp("run"), ROWS, references=REFERENCES)
    return evaluate_captions(run, splits=splits, metrics=f"{FAST_METRICS},vocabulary")


def evaluate_subset(directory, items, metrics):
    rows = [
        {"id": f"x{n}", "prediction": CAPTIONS[item_id], "references": texts}
        for n, (item_id, texts) in enumerate(items)
    ]
    documents = write_json(directory / "all.json", REFERENCES)
    return evaluate_captions(write_json(directory / "part.json", rows), directory, idf_from=documents, metrics=metrics)


def test_a_subset_by_item_scores_its_items_against_all_their_references(full_evaluation, tmp_path):
    expected = evaluate_subset(
        tmp_path, [(item_id, REFERENCES[item_id]) for item_id in dict(ZERO_SHOT_TEXTS)], f"{FAST_METRICS},vocabulary"
    ).values
    rows = read_summary_rows(full_evaluation, "zero_shot")
    assert {name: row["value"] for name, row in rows.items()} == pytest.approx(expected)
    assert rows["cider"]["items"] == rows["cider"]["expected"] == len(dict(ZERO_SHOT_TEXTS)) < len(ZERO_SHOT_TEXTS)


def test_a_subset_by_caption_scores_each_caption_as_the_sole_reference(full_evaluation, tmp_path):
    expected = evaluate_subset(tmp_path, [(item_id, [text]) for item_id, text in ZERO_SHOT_TEXTS], FAST_METRICS).values
    rows = read_summary_rows(full_evaluation, "zero_shot_captions")
    assert {name: row["value"] for name, row in rows.items()} == pytest.approx(expected)
    assert rows["cider"]["items"] == len(ZERO_SHOT_TEXTS)
    assert sum(
        read_summary_rows(full_evaluation, f"{name}_captions")["cider"]["items"] for name in ("normal", "few_shot")
    ) == 90 - len(ZERO_SHOT_TEXTS)
    assert f"{expected['cider']:.4f} (" in describe_scores(full_evaluation.summary.to_pylist(), None)[-1]


def test_score_against_frequency_leaves_out_captions_without_a_pair(full_evaluation):
    bands = read_frequency(full_evaluation.directory)["cider"]
    assert {band: row["items"] for band, row in bands.items()} == {"0": 26, "1-2": 26, "3-10": 13, "11-100": 13}
    assert bands["0"]["value"] == read_summary_rows(full_evaluation, "zero_shot_captions")["cider"]["value"]
    assert Image.open(f"{full_evaluation.directory}/frequency.png").width > 1000


def test_failures_and_segments_count_in_a_subset_as_they_do_overall(full_evaluation, splits, tmp_path):
    rows = [*ROWS[1:], {**ROWS[2], "segment": 1}]
    run = write_run(tmp_path, rows, [("clip0.mp4", "decode", "broken")], REFERENCES)
    result = evaluate_captions(run, splits=splits, metrics="cider")
    for subset, failed in {"zero_shot": 1, "zero_shot_captions": 2}.items():
        before = read_summary_rows(full_evaluation, subset)["cider"]
        after = read_summary_rows(result, subset)["cider"]
        assert (after["failed"], after["items"]) == (failed, before["items"] - failed)
        assert after["value"] < before["value"]
    untouched = [read_summary_rows(evaluation, "normal_captions")["cider"] for evaluation in (result, full_evaluation)]
    assert untouched[0]["value"] == pytest.approx(untouched[1]["value"])


def test_a_later_call_keeps_the_breakdown_until_the_items_change(splits, tmp_path):
    captions = write_json(tmp_path / "c.json", CAPTIONS)
    output_directory = tmp_path / "out"
    references = write_json(tmp_path / "r.json", REFERENCES)
    evaluate_captions(captions, output_directory, references=references, splits=splits, metrics="rouge_l")
    later = evaluate_captions(captions, output_directory, metrics="vocabulary")
    assert list(read_summary_rows(later, "few_shot")) == ["rouge_l", "vocabulary"]
    assert list(read_summary_rows(later, "few_shot_captions")) == ["rouge_l"]

    others = write_json(tmp_path / "others.json", {"other": "A dog."})
    assert len(evaluate_captions(others, output_directory, metrics="vocabulary").summary) == 1
    assert not list(output_directory.glob("frequency.*"))
    with pytest.raises(ZsvcError, match="No caption is in the splits"):
        evaluate_captions(others, output_directory, splits=Path(splits, "splits.parquet"), metrics="vocabulary")


def test_few_shot_can_include_zero_shot():
    rows = pa.table({"subset": ["normal", "few_shot", "zero_shot"]})
    for includes in (False, True):
        subsets = Splits(rows, {"reading": {"few_includes_zero": includes}}).get_subset_masks()
        assert subsets["few_shot"].tolist() == [False, True, includes]
