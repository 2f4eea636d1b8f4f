"""`zsvc evaluate` with the metrics that need no model: formats, counts, failures and messages."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest

from testkit.stored_runs import make_blank_row, make_row, write_run
from tests.evaluation.corpora import FAST_METRICS, make_corpus, read_items, read_summary_rows, run_command, write_json
from zsvc import ZsvcError, evaluate_captions
from zsvc.evaluation.metrics import ngram, spice
from zsvc.evaluation.scores import ScoresDirectory, read_scores
from zsvc.store.tables import read_table, write_table

CAPTIONS, REFERENCES = make_corpus(12)
ROWS = [make_row(f"{item_id}.mp4", caption) for item_id, caption in CAPTIONS.items()]


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return evaluate_captions(
        write_run(tmp_path_factory.mktemp("baseline"), ROWS, references=REFERENCES), metrics=FAST_METRICS
    )


@pytest.fixture
def input_files(tmp_path):
    return write_json(tmp_path / "captions.json", CAPTIONS), write_json(tmp_path / "references.json", REFERENCES)


@pytest.mark.parametrize("name", ["coco.json", "a.csv", "a.jsonl", "a.parquet"])
def test_a_file_in_any_format_scores_as_the_run_does(baseline, input_files, tmp_path, name):
    table = pd.DataFrame({"image_id": CAPTIONS.keys(), "caption": CAPTIONS.values()})[::-1]
    path = tmp_path / name
    {
        ".json": lambda: table.to_json(path, orient="records"),
        ".csv": lambda: table.to_csv(path, index=False),
        ".jsonl": lambda: table.to_json(path, orient="records", lines=True),
        ".parquet": lambda: table.to_parquet(path),
    }[path.suffix]()
    result = evaluate_captions(path, tmp_path / "scores", references=input_files[1], metrics=FAST_METRICS)
    assert result.values == pytest.approx(baseline.values)


def test_a_failed_item_counts_as_zero_even_when_it_was_the_worst(baseline, tmp_path):
    before = read_items(baseline)
    worst = min(before, key=lambda item_id: before[item_id]["cider"])
    rows = [row for row in ROWS if row["id"] != worst]
    run = write_run(tmp_path, rows, [(worst, "decode", "broken")], REFERENCES, counts={"expected": 20})
    result = evaluate_captions(run, metrics=FAST_METRICS)
    for name, summary in read_summary_rows(result).items():
        assert summary["value"] < baseline.values[name]
        assert (summary["items"], summary["failed"], summary["expected"]) == (11, 1, 20)
    after = read_items(result)
    assert "cider" in after.pop(worst)["failed"]
    assert after == {item_id: row for item_id, row in before.items() if item_id != worst}


def test_a_file_that_leaves_items_out_reports_them(input_files, tmp_path, capsys):
    subset = write_json(tmp_path / "some.json", dict(list(CAPTIONS.items())[:9]))
    status = run_command(
        "evaluate", subset, "--references", input_files[1], "--metrics=cider", "--output", tmp_path / "out"
    )
    output = capsys.readouterr().out
    assert status == 0
    assert "9 of 12" in output and "3 expected items are missing" in output and "--idf-from" in output


def test_a_videos_segments_weigh_as_one_item(baseline, tmp_path):
    extra = [{**ROWS[0], "segment": segment} for segment in (1, 2, 3)]
    result = evaluate_captions(write_run(tmp_path, ROWS + extra, references=REFERENCES), metrics=FAST_METRICS)
    assert result.summary.to_pylist() == baseline.summary.to_pylist()


def test_one_metric_failing_loses_no_other(baseline, input_files, tmp_path, monkeypatch):
    monkeypatch.setattr(ngram, "compute_meteor_scores", lambda *_: 1 / 0)
    result = evaluate_captions(input_files[0], tmp_path, references=input_files[1], metrics="ngram,spice,novel")
    assert result.values == pytest.approx(baseline.values)
    assert result.errors.keys() == {"meteor", "spice", "novel"}
    assert "--spice-jars" in result.errors["spice"] and "--training-captions" in result.errors["novel"]


def test_without_java_the_message_says_so_and_the_rest_is_written(input_files, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    message = run_command("evaluate", input_files[0], "--references", input_files[1], "--output", tmp_path / "out")
    assert re.search(r"Not scored: bleu1, .*meteor\. Java is missing.*apt install", message)
    assert list(read_scores(str(tmp_path / "out")).origins) == ["supported", "content_words", "vocabulary"]


def test_spices_answers_are_matched_to_items_by_id(tmp_path, monkeypatch):
    """CoreNLP's jars cannot be installed from a package, so a stand-in answers in SPICE's format."""

    def run_spice(arguments, program):
        input_path, _, output_path = map(Path, arguments[-4:-1])
        items = json.loads(input_path.read_text())
        scores = [{"image_id": item["image_id"], "scores": {"All": {"f": len(item["test"]) / 10}}} for item in items]
        write_json(output_path, scores[::-1])

    for name in spice.CORENLP_JAR_NAMES:
        (tmp_path / name).touch()
    monkeypatch.setattr(spice, "run_java", run_spice)
    assert spice.compute_spice_scores(["a", "a dog"], [["x"], ["y"]], str(tmp_path), "java")["spice"].tolist() == [
        0.1,
        0.5,
    ]


def test_vocabulary_and_novelty_ignore_case_and_punctuation(tmp_path):
    captions = write_json(tmp_path / "c.json", {"a": "A dog runs.", "b": "a DOG's bone", "c": "", "d": "Runs!"})
    (tmp_path / "train.txt").write_text("a dog runs\nsomething else\n")
    result = evaluate_captions(captions, tmp_path, training_captions=tmp_path / "train.txt")
    assert result.values == {"vocabulary": 5, "novel": 0.5, "content_words": 1.25}
    assert "1 of 4 captions are empty." in result.warnings


def test_a_later_call_adds_metrics_but_keeps_none_of_other_captions(input_files, tmp_path):
    evaluate_captions(input_files[0], tmp_path, references=input_files[1], metrics="rouge_l")
    assert list(evaluate_captions(input_files[0], tmp_path, metrics="vocabulary").values) == ["rouge_l", "vocabulary"]
    write_json(tmp_path / "captions.json", CAPTIONS | {"clip0": "Something new."})
    assert list(evaluate_captions(input_files[0], tmp_path, metrics="vocabulary").values) == ["vocabulary"]


@pytest.mark.parametrize(
    ("info", "label", "published"),
    [
        ({}, "", 0.174),
        ({"settings": {"method": "zerocap"}}, "", 0.096),
        ({"settings": {"method": "magic"}}, "", 0.140),
        ({"settings": {"bank": "banks/msrvtt"}}, "with a caption bank", None),
        ({"settings": {"method": "vlm"}}, "with a vision-language model trained on paired data", None),
        ({"settings": {"checkpoint": "trained"}}, "from a trained checkpoint", None),
        ({"models": {"language": {"label": "MAGIC on plain GPT-2"}}}, "MAGIC on plain GPT-2", None),
    ],
)
def test_a_run_is_shown_beside_its_methods_published_row_unless_it_is_labelled(tmp_path, info, label, published):
    result = evaluate_captions(write_run(tmp_path, ROWS, input="/data/msvd", **info), metrics="vocabulary")
    assert read_summary_rows(result)["vocabulary"]["label"] == label
    assert (result.published and result.published.scores["cider"]) == published


def test_a_run_in_a_bucket_is_scored_there(baseline, bucket):
    result = evaluate_captions(write_run(f"{bucket}/run", ROWS, references=REFERENCES), metrics=FAST_METRICS)
    assert result.directory == f"{bucket}/run/scores"
    assert read_scores(result.directory).build_summary() == baseline.summary


@pytest.mark.parametrize(
    ("captions", "options", "message"),
    [
        (CAPTIONS, {"metrics": "cidre"}, "Did you mean 'cider'"),
        (CAPTIONS, {"judges": {"videoclip": "x"}}, "no judge 'videoclip'"),
        (CAPTIONS, {"references": None}, "nothing to score the captions against"),
        (CAPTIONS, {"splits": "nowhere"}, "no splits at nowhere"),
        ({"other": "A dog."}, {}, "must share ids"),
        ({"clip0": ["A dog.", "A cat."]}, {}, "several captions for 'clip0'"),
        ({"clip0": "dog " * 3000}, {}, "longer than 10,000"),
        ([], {}, "no captions"),
    ],
)
def test_bad_input_is_refused_with_its_cause(input_files, tmp_path, captions, options, message):
    with pytest.raises(ZsvcError, match=message):
        evaluate_captions(
            write_json(tmp_path / "bad.json", captions), tmp_path / "out", **{"references": input_files[1]} | options
        )
    assert not (tmp_path / "out").exists()


def test_someone_elses_table_is_not_replaced(input_files, tmp_path):
    pd.DataFrame({"mine": [1]}).to_parquet(tmp_path / "items.parquet")
    with pytest.raises(ZsvcError, match="not written by zsvc"):
        evaluate_captions(input_files[0], tmp_path, metrics="vocabulary")
    assert list(pd.read_parquet(tmp_path / "items.parquet")) == ["mine"]


def test_supported_is_the_fraction_of_captions_that_invent_nothing(tmp_path):
    captions = write_json(tmp_path / "c.json", {"a": "Dogs are running.", "b": "A dog eats a bone.", "c": ""})
    references = write_json(tmp_path / "r.json", {name: ["a dog runs", "it eats"] for name in "abc"})
    result = evaluate_captions(captions, tmp_path, references=references, metrics="supported")
    assert result.values == pytest.approx({"supported": 1 / 3, "content_words": 5 / 3})


def test_blank_rows_are_left_out_unless_a_wholly_blank_item_has_references(tmp_path):
    rows = [make_row("faded.mp4"), make_blank_row("faded.mp4", segment=1), make_blank_row("black.mp4")]
    references = {"faded": ["A dog runs."], "black": ["A dog runs."]}
    result = evaluate_captions(write_run(tmp_path, rows, references=references), metrics="supported,rouge_l")
    assert result.values == {"rouge_l": 0.5, "supported": 0.5, "content_words": 2}
    counts = {name: (row["items"], row["expected"], row["failed"]) for name, row in read_summary_rows(result).items()}
    assert counts == {"rouge_l": (2, 2, 0), "supported": (2, 2, 0), "content_words": (1, 1, 0)}
    (warning,) = result.warnings
    assert "2 of 3 rows are blank" in warning


def test_a_references_column_is_read_at_any_position(tmp_path):
    columns = {"id": ["a"], "prediction": ["A dog."], **{f"extra{index}": [index] for index in range(40)}}
    pd.DataFrame(columns | {"references": ["a dog runs"]}).to_csv(tmp_path / "wide.csv", index=False)
    assert evaluate_captions(tmp_path / "wide.csv", tmp_path, metrics="supported").values["supported"] == 1


def test_a_stem_does_not_match_across_directories_and_a_path_beats_a_row_number(shared, tmp_path):
    cases = shared / "cases/pairing"
    references = cases / "stem_references.json"
    result = evaluate_captions(cases / "stem_captions.json", tmp_path, references=references, metrics="supported")
    summary = read_summary_rows(result)
    assert (summary["supported"]["items"], summary["content_words"]["items"]) == (1, 2)
    references = cases / "numbered_references.csv"
    result = evaluate_captions(cases / "numbered_captions.json", tmp_path, references=references, metrics="bleu1")
    assert result.values["bleu1"] == pytest.approx(1)


def test_signed_urls_match_their_references_and_are_neither_stored_nor_printed(tmp_path, capsys):
    urls = ["https://user:EXAMPLE@127.0.0.1/a.mp4", "https://127.0.0.1/b.mp4?X-Amz-Signature=EXAMPLE"]
    pd.DataFrame({"url": urls, "caption": ["A dog.", "A cat."]}).to_csv(tmp_path / "c.csv", index=False)
    output_directory = tmp_path / "out"
    options = ["--references", tmp_path / "c.csv", "--metrics", "supported", "--output", output_directory]
    assert run_command("evaluate", tmp_path / "c.csv", *options) == 0
    items = pd.read_parquet(output_directory / "items.parquet")
    assert items["supported"].tolist() == [1, 1]
    assert "EXAMPLE" not in str(items.to_dict()) + "".join(capsys.readouterr())


def test_a_second_job_on_the_same_scores_is_refused(input_files, tmp_path):
    with ScoresDirectory(tmp_path).lock(), pytest.raises(ZsvcError, match="another job is writing"):
        evaluate_captions(input_files[0], tmp_path, metrics="vocabulary")


def test_a_stored_metric_that_is_unknown_is_not_dropped(input_files, tmp_path):
    evaluate_captions(input_files[0], tmp_path, metrics="vocabulary")
    url = str(tmp_path / "items.parquet")
    table = read_table(url)
    metadata = table.schema.metadata[b"scores"].replace(b"vocabulary", b"future_metric")
    write_table(url, table.replace_schema_metadata({"scores": metadata}))
    with pytest.raises(ZsvcError, match="does not know: future_metric"):
        evaluate_captions(input_files[0], tmp_path, metrics="content_words")


def test_a_reference_that_fits_files_in_two_directories_goes_to_neither(tmp_path):
    captions = write_json(tmp_path / "c.json", {"cats/1.jpg": "A cat.", "dogs/1.jpg": "A dog.", "dogs/2.jpg": "A dog."})
    references = write_json(tmp_path / "r.json", {"1": ["a cat"], "2": ["a dog"]})
    result = evaluate_captions(captions, tmp_path, references=references, metrics="supported")
    assert [item["supported"] for item in read_items(result).values()] == [None, None, 1]


def test_a_runs_numbered_items_are_matched_by_path_and_span(tmp_path):
    rows = [
        make_row("1", "A dog.", uri="/data/a.mp4", span="6.0,9.0"),
        make_row("2", "A cat.", uri="/data/a.mp4", span="1.0,3.5"),
    ]
    (tmp_path / "r.csv").write_text("id,path,start,end,caption\n1,a.mp4,1,3.5,a cat\n2,a.mp4,6,9,a dog\n")
    result = evaluate_captions(write_run(tmp_path / "run", rows), references=tmp_path / "r.csv", metrics="supported")
    assert result.values["supported"] == 1
