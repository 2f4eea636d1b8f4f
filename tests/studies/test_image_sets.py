import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from testkit.stored_runs import write_video
from tests.evaluation.corpora import run_command, write_image
from zsvc import Run, ZsvcError, load_settings
from zsvc.evaluation.metrics.models import Example
from zsvc.evaluation.scores import Scores
from zsvc.media import decode
from zsvc.store.tables import write_table
from zsvc.studies.image_sets import CURVES, compute_affinity, compute_curves, compute_homogeneity, sample_sets
from zsvc.studies.image_sets_plot import plot_curves
from zsvc.workflows.image_sets import study_image_sets


def test_homogeneity_scores_each_images_references_on_the_other_images():
    images = np.eye(3)
    references = [np.array([[0.8, 0.6, 0], [0.6, -0.8, 0]]), np.array([[0.28, 0.96, 0]]), np.array([[0, 0, 1]])]
    affinity = compute_affinity(images, references)
    assert compute_homogeneity(affinity, (0, 1)) == pytest.approx(2.5 * ((0.6 + 0) / 2 + 0.28) / 2)
    assert compute_homogeneity(affinity, (0, 1, 2)) == pytest.approx(2.5 * (0.3 + 0.28) / 6)
    assert compute_homogeneity(affinity, (0,)) == pytest.approx(2.5 * 0.7)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(images=st.integers(5, 12), size=st.integers(1, 4), seed=st.integers(0, 99), is_uniform=st.booleans())
def test_there_can_be_as_many_different_sets_as_images(images, size, seed, is_uniform):
    generator = np.random.default_rng(seed)
    affinity = np.ones((images, images)) if is_uniform else generator.random((images, images))
    sets = sample_sets(affinity, size, images, generator)
    assert len(set(map(frozenset, sets))) == len(sets) == images
    assert all(len(set(members)) == size for members in sets)


def test_the_sets_run_from_one_subject_to_several():
    subjects = np.arange(400) // 10  # four images taken at random would share one subject once in 126,000 sets
    sets = sample_sets(1.0 * (subjects[:, None] == subjects), 4, 100, np.random.default_rng(0))
    counts = np.bincount([len(set(subjects[list(members)])) for members in sets])
    assert counts[1] >= 15 and counts[3:].sum() >= 15


def test_the_curves_follow_bins_of_homogeneity_and_count_a_failed_set_as_zero():
    ids = [f"2-{i}" for i in range(8)]
    homogeneity = np.array([7, 0, 6, 1, 5, 2, 4, 3]) / 10
    sets = pa.table({"id": ids, "size": [2] * 8, "homogeneity": homogeneity})
    failed = homogeneity == 0.7
    scores = Scores(pa.array(ids), pa.array([0] * 8))
    scores.columns = {
        "clip_score": np.where(failed, 0, 1 - homogeneity),
        "perplexity_pooled": np.where(failed, np.nan, np.exp(homogeneity)),
        "perplexity_counts": np.column_stack([3 * homogeneity, [3] * 8]),
    }
    scores.failed = dict.fromkeys(["clip_score", "perplexity_pooled"], failed)
    points = list(compute_curves("paper", sets, scores))
    assert [point["homogeneity"] for point in points] == pytest.approx([0.15, 0.55] * 2)
    assert [point["value"] for point in points] == pytest.approx([0.85, 1.5 / 4, np.exp(0.15), np.exp(0.5)])
    assert all(point["interval"][0] < point["value"] < point["interval"][1] for point in points)

    result = {"method": "paper", "size": 2, "homogeneity": 0.7, "clip_score": 0.25, "perplexity": None}
    figure = plot_curves(pa.Table.from_pylist(points, CURVES), pa.Table.from_pylist([result]), {"paper": "the $paper$"})
    drawn = {
        i: axes.lines[0].get_xydata().tolist() for i, axes in enumerate(figure.axes) if axes.lines[0].get_xydata().size
    }
    expected = [[point["homogeneity"], point["value"]] for point in points]
    assert drawn == {1: expected[:2], 5: expected[2:]}
    assert figure.axes[1].collections[0].get_offsets().tolist() == [[0.7, 0.25]]


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """Six good images, and three files that a study must leave out."""
    directory = tmp_path_factory.mktemp("image_directory")
    for index in range(6):
        write_image(directory / f"{index}.png", index)
    (directory / "broken.png").write_bytes(b"not an image")
    write_video(directory / "video.mp4")
    media = [path.name for path in directory.iterdir()]
    write_image(directory / "unreferenced.png", 9)
    (directory / "references.json").write_text(json.dumps({name: [f"a {name} dog", f"cat {name}"] for name in media}))
    return directory


@pytest.fixture(scope="module")
def judges(tiny, tmp_path_factory):
    from transformers import AutoTokenizer, BertConfig, BertForMaskedLM

    directory = tmp_path_factory.mktemp("bert")
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertForMaskedLM(BertConfig(**shape)).save_pretrained(directory)
    AutoTokenizer.from_pretrained("google-bert/bert-base-uncased").save_pretrained(directory)
    return {"clip": tiny["clip_model"], "bert": str(directory)}


def test_a_study_captions_scores_and_plots_its_sets_and_resumes(image_directory, tiny, judges, tmp_path, ray_session):
    from zsvc.evaluation.metrics.clip import ClipScore

    command = [
        "sets",
        str(image_directory),
        str(tmp_path),
        "--references",
        str(image_directory / "references.json"),
        "--sets",
        "2",
    ]
    command += ["--method", "magic+max_tokens=3", *(f"--set={key}={value}" for key, value in tiny.items())]
    command += [*(f"--judge={name}={model}" for name, model in judges.items())]
    assert run_command(*command) == 0
    sets = pq.read_table(tmp_path / "sets.parquet").to_pylist()
    results = pq.read_table(tmp_path / "results.parquet").to_pylist()
    assert [len(row["uris"]) for row in sets] == [row["size"] for row in results] == [1, 1, 2, 2, 3, 3, 4, 4]
    assert {uri for row in sets for uri in row["uris"]} <= {str(image_directory / f"{i}.png") for i in range(6)}
    assert Image.open(tmp_path / "curves.png").format == "PNG"
    run = Run.open(tmp_path / "runs/magic+max_tokens=3")
    assert (run.settings.max_tokens, run.info["models"]["language"]["label"]) == (3, "MAGIC on plain GPT-2")

    def compute_clip_score(text, uris):
        (segment,) = decode(uris, load_settings())
        return metric_model.score([Example(text, [], segment.frames)])["clip_score"][0]

    metric_model = ClipScore(judges["clip"])
    uris = sets[4]["uris"]
    references = json.loads((image_directory / "references.json").read_text())
    crossed = [
        compute_clip_score(text, [other for other in uris if other != uri])
        for uri in uris
        for text in references[uri.split("/")[-1]]
    ]
    assert results[4]["homogeneity"] == pytest.approx(np.mean(crossed), abs=1e-4)
    assert results[4]["clip_score"] == pytest.approx(compute_clip_score(results[4]["caption"], uris), abs=0.03)

    parts = run.list_parts("captions")
    references = image_directory / "references.json"
    # A study without a manifest has its parameters in the metadata of its sets.
    parameters = json.loads((tmp_path / "study.json").read_text())["parameters"]
    (tmp_path / "study.json").unlink()
    table = pq.read_table(tmp_path / "sets.parquet")
    write_table(str(tmp_path / "sets.parquet"), table.replace_schema_metadata({"study": json.dumps(parameters)}))
    again = study_image_sets(image_directory, tmp_path, references, ["magic+max_tokens=3"], tiny, sets=2, judges=judges)
    assert (again.results.to_pylist(), run.list_parts("captions")) == (results, parts)
    with pytest.raises(ZsvcError, match="sets was 2, now 3"):
        study_image_sets(image_directory, tmp_path, references, ["magic"], tiny, sets=3, judges=judges)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"references": None}, "--references"),
        ({"sets": 8}, "has 7 single images with references"),
        ({"sets": 0}, "--sets from 1"),
        ({"pool": 10**6}, "--pool must be"),
        ({"methods": ["magik"]}, "Did you mean 'magic'"),
        ({"methods": ["paper+choose=perplexity"]}, "Did you mean 'choose_by'"),
        ({"methods": ["magic", "Magic"]}, "the same name"),
    ],
    ids=str,
)
def test_a_study_that_cannot_run_names_the_cause_and_writes_nothing(image_directory, tmp_path, change, message):
    with pytest.raises(ZsvcError, match=re.escape(message)):
        study_image_sets(
            image_directory,
            tmp_path / "study",
            **{"references": image_directory / "references.json", "sets": 2, **change},
        )
    assert not (tmp_path / "study").exists()


def test_a_study_leaves_a_foreign_directory_alone_and_stores_no_signed_url(image_directory, tmp_path):
    (tmp_path / "images.csv").write_text("url,caption\nsomewhere://bucket/a.png?signature=secret,A dog.\n")
    with pytest.raises(ZsvcError, match="not empty"):
        study_image_sets(image_directory, tmp_path, image_directory / "references.json", sets=2)
    with pytest.raises(ZsvcError, match="holds credentials") as error_info:
        study_image_sets(tmp_path / "images.csv", tmp_path / "study", sets=2)
    assert "secret" not in str(error_info.value)
    assert [path.name for path in tmp_path.iterdir()] == ["images.csv"]
