"""The report, as Chromium shows it."""

import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from testkit.stored_runs import (
    COLOURS,
    make_blank_row,
    make_image_row,
    make_row,
    write_nightly_run,
    write_run,
    write_scores,
    write_splits,
    write_video,
)
from zsvc import ZsvcError, evaluate_captions, write_report
from zsvc.cli.main import main
from zsvc.corpus import join_uris
from zsvc.report import thumbnails
from zsvc.store import files

ROWS = [
    make_row("clip2.mp4", "A dog runs.", 0.6),
    make_row("clip10.mp4", "Un café noir.", 0.9),
    make_row("clip1.mp4", "A dog sleeps.", 0.4),
]
GET_MEAN_COLOUR = """async (image) => {
    image.loading = "eager";
    await image.decode();
    const canvas = new OffscreenCanvas(1, 1).getContext("2d");
    canvas.drawImage(image, 0, 0, 1, 1);
    return [...canvas.getImageData(0, 0, 1, 1).data.slice(0, 3)];
}"""


@pytest.fixture
def open_report(browser_page):
    def open_page(run, thumbnails=False, **options):
        browser_page.goto(Path(write_report(run, thumbnails=thumbnails, **options)).as_uri())
        return browser_page

    return open_page


def get_texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def get_visible_ids(page):
    return get_texts(page, "#cards .card:not([hidden]) .id")


def test_scores_are_shown_with_intervals_beside_the_published_ones(open_report, tmp_path):
    run = write_run(tmp_path / "run", [*ROWS, make_row("later.mp4")], input="/data/msvd/videos")
    ids = [*(row["id"] for row in ROWS), "broken.mp4"]
    cider, _ = write_scores(run, ids, failed_ids={"broken.mp4"}, cider=[0.2, 0.4, 0.6, 0], clip_score=[1, 1, 1, 0])
    page = open_report(run)
    low, high = cider["interval"]
    assert get_texts(page, "tr[data-metric=cider] td") == ["0.300", f"{low:.3f} – {high:.3f}", "0.174", "", "3 of 4"]
    assert "MSVD test set, 670 items" in page.inner_text("#scores")
    assert "Rows without scores: 1" in page.inner_text("#scores")
    assert get_texts(page, "#charts .histogram b") == ["Run CLIP-S", "CIDEr-D", "CLIP-S"]
    assert get_texts(page, "#label") == get_texts(page, "#subsets") == []


@pytest.mark.parametrize(
    ("info", "label"),
    [
        ({"settings": {"bank": "/banks/msrvtt"}}, "with a caption bank"),
        ({"settings": {"checkpoint": "/trained/coco"}}, "from a trained checkpoint"),
        ({"models": {"language": {"label": "MAGIC on plain GPT-2"}}}, "MAGIC on plain GPT-2"),
    ],
)
def test_a_labelled_run_shows_its_label_and_no_published_score(open_report, tmp_path, info, label):
    run = write_run(tmp_path / "run", ROWS, input="/data/msvd/videos", **info)
    assert get_texts(open_report(run), "#label") == [label]
    write_scores(run, ["clip1.mp4"], cider=[0.3])
    scores = open_report(run).inner_text("#scores")
    assert label in scores and "Published" not in scores


def test_scores_are_broken_down_by_subset_and_plotted_against_pair_frequency(open_report, tmp_path):
    references = {"clip2": ["a dog runs", "two cats"], "clip10": ["un café noir"], "clip1": ["the moon"]}
    captions = [(item_id, text) for item_id, texts in references.items() for text in texts]
    run = write_run(tmp_path / "run", ROWS, references=references)
    evaluate_captions(run, splits=write_splits(tmp_path, captions, [500, 0, 500, 0]), metrics="rouge_l")
    page = open_report(run)
    assert get_texts(page, "#scores tbody th") == ["ROUGE-L"]
    assert get_texts(page, "[data-subsets=rouge_l] td:nth-child(3n+2)") == [
        "1.000",
        "–",
        "0.500",
        "1.000",
        "–",
        "0.000",
    ]
    assert get_texts(page, ".frequency circle") == ["0: 0.000, 2 captions", "101-1k: 1.000, 2 captions"]


def test_charts_cover_every_row_and_not_only_the_sample(open_report, tmp_path):
    page = open_report(write_run(tmp_path / "run", [*ROWS, make_row("bank.mp4", sentences=[], origin="bank")]), rows=1)
    assert sum(int(text.rpartition(" ")[2]) for text in get_texts(page, "#charts .histogram .bar")) == 4
    assert get_texts(page, ".by-sentence circle") == [
        "Sentence 1: 0.500, best so far 0.500",
        "Sentence 2: 0.633, best so far 0.667",
        "Sentence 3: 0.300, best so far 0.667",
    ]
    assert get_texts(page, "#time dt") == ["search", "embed", "read and decode"]
    assert get_texts(page, "#time dd:not(:has(i))") == ["2.5 min", "45.0 s", "20.0 s"]


@pytest.mark.parametrize(
    ("status", "verdict"),
    [
        ("regressed", "Night 2026-03-03 got worse CIDEr-D is 0.300, −0.110 since 2026-03-02 (p = 0.004)"),
        ("ok", "No regression in this run on night 2026-03-03 Compared with 2026-03-02."),
        ("accepted", "Night 2026-03-03 was accepted"),
        ("new", "Night 2026-03-03 has no earlier night"),
    ],
)
def test_the_first_screen_says_whether_last_night_got_worse(open_report, tmp_path, status, verdict):
    nights = [(0.4, "new"), (0.41, "ok"), (0.3, status)]
    speed = {"items_per_s": (25.0, "new" if status == "new" else "ok")}
    measures = [{"items_per_s": (25.0, "new"), "cider": nights[0]}, *(speed | {"cider": night} for night in nights[1:])]
    run = write_nightly_run(tmp_path, measures, ROWS)
    write_scores(run, ["clip1.mp4"], cider=[0.3])
    page = open_report(run)
    assert get_texts(page, "#verdict")[0].startswith(verdict)
    assert page.locator("#verdict").bounding_box()["y"] < 200
    points = page.locator(".trend", has_text="CIDEr-D").locator("circle").all()
    first, second, third = (float(point.get_attribute("cy")) for point in points)
    assert second < first < third  # y grows downward
    assert page.locator("circle.regressed").count() == page.locator("tr.regressed").count() == (status == "regressed")
    assert "0.174" in page.inner_text("#scores")


def test_a_good_run_points_to_the_runs_of_its_night_that_got_worse(open_report, tmp_path):
    others = [{"dataset": "coco", "status": "regressed"}, {"variant": "magic"}]
    run = write_nightly_run(tmp_path, [{"cider": (0.4, "new")}, {"cider": (0.4, "ok")}], ROWS, others)
    write_report(write_run(run.replace("msvd/paper", "coco/paper"), ROWS[:1]), thumbnails=False)
    page = open_report(run)
    assert get_texts(page, "#other-regressions li") == ["coco, paper: CIDEr-D"]
    with page.expect_navigation():
        page.click("#other-regressions a")
    assert get_visible_ids(page) == ["clip2.mp4"]


def test_search_and_sort(open_report, tmp_path):
    run = write_run(tmp_path / "run", ROWS, references={"clip1": ["a puppy naps", "a tired dog"]})
    write_scores(run, ["clip2.mp4", "clip1.mp4"], cider=[0.1, 0.9])
    page = open_report(run)
    assert get_visible_ids(page) == ["clip10.mp4", "clip2.mp4", "clip1.mp4"]
    for order, numbers in {
        "+clip_score": [1, 2, 10],
        "-cider": [1, 2, 10],
        "+cider": [2, 1, 10],
        "+id": [1, 2, 10],
    }.items():
        page.select_option("#sort", order)
        assert get_visible_ids(page) == [f"clip{n}.mp4" for n in numbers]
    for words, numbers in {
        "DOG": [1, 2],
        "runs dog": [2],
        "cafe": [10],
        "tired": [1],
        "clip10": [10],
        ".*(": [],
    }.items():
        page.fill("#search", words)
        assert get_visible_ids(page) == [f"clip{n}.mp4" for n in numbers]
    assert page.inner_text("#count") == "0 of 3"


def test_a_card_shows_keyframes_references_and_sentences(open_report, tmp_path):
    video = write_video(tmp_path / "a.mp4")
    image_paths = [str(tmp_path / f"{n}.png") for n in range(2)]
    for image_path, colour in zip(image_paths, COLOURS[1:], strict=True):
        Image.new("RGB", (20, 30), colour).save(image_path)
    (tmp_path / "damaged.mp4").write_text("not a video")
    rows = [
        make_row("videos/a.mp4", "A dog runs.", 0.9, uri=video, keyframe_times_s=[0, 0.3, 1.2, 1.5, 2, 2.5]),
        make_image_row("set", "Two.", 0.8, uri=join_uris(image_paths)),
        make_row("gone.mp4", "Gone.", 0.7),
        make_row("damaged.mp4", "Damaged.", 0.6, uri=str(tmp_path / "damaged.mp4")),
    ]
    page = open_report(
        write_run(tmp_path / "run", rows, references={"a": ["one", "two"], "b": ["other"]}), thumbnails=True
    )
    colours = [image.evaluate(GET_MEAN_COLOUR) for image in page.locator(".frames img").all()]
    assert np.abs(np.array(colours) - np.array(COLOURS)[[0, 1, 1, 2, 1, 2]]).max() < 12
    assert get_texts(page, ".frames span") == ["0.0 s", "1.2 s", "1.5 s", "2.5 s"]
    gone, damaged = get_texts(page, ".no-frames")
    assert "not found" in gone and "not a video" in damaged
    assert get_texts(page, ".references li") == ["one", "two"]
    page.locator(".sentences summary").first.click()
    assert get_texts(page, ".sentences li:visible") == [
        "Image of a blur. 0.500",
        "Image of A dog runs. 0.900",
        "Image of a thing. 0.300",
    ]
    assert get_texts(page, ".chosen:visible") == ["Image of A dog runs. 0.900"]


def test_a_large_run_shows_its_best_worst_and_random(open_report, tmp_path):
    numbers = np.random.default_rng(0).permutation(3000)
    run = write_run(tmp_path / "run", [make_row(str(n), clip_score=n / 3000) for n in numbers], part_rows=700)
    page = open_report(run, rows=60)
    assert "60 of 3,000 rows" in page.inner_text("#captions") and len(get_visible_ids(page)) == 24
    page.click("#more")
    assert len(set(get_visible_ids(page))) == 60
    groups = {}
    for group in "best", "worst", "random":
        page.select_option("#group", group)
        groups[group] = sorted(map(int, get_visible_ids(page)))
    assert (groups["best"], groups["worst"]) == (list(range(2980, 3000)), list(range(20)))
    assert len(groups["random"]) == 20 and groups["random"][0] < 1000 < 2000 < groups["random"][-1]
    assert Path(run, "report.html").stat().st_size < 150_000


def test_flags_and_signals_cover_every_row_and_rare_flags_get_a_card(open_report, tmp_path):
    rows = [make_row(str(n), motion=n / 400, flags=["static"] if n < 50 else []) for n in range(200)]
    rows += [make_blank_row("black"), make_row("slide", flags=["static", "text"])]
    page = open_report(write_run(tmp_path / "run", rows, part_rows=70), rows=30)
    assert get_texts(page, "#flags dt") == ["blank", "static", "text"]
    assert get_texts(page, "#flags dd:not(:has(i))") == ["1", "51", "1"]
    labels = ["Duration (s)", "Width", "Height", "Frame rate", "Motion", "Brightness", "Sharpness"]
    assert get_texts(page, "#signals .histogram b") == labels
    assert "202 rows" in page.locator("#signals .histogram", has_text="Motion").inner_text()
    for flag, item_id in ("blank", "black"), ("text", "slide"):
        page.select_option("#group", flag)
        assert get_visible_ids(page) == [item_id]
    assert page.locator("#confidence").count() == 0


def test_the_slider_shows_the_clips_on_either_side_of_a_confidence_threshold(open_report, tmp_path):
    rows = [make_row(str(n), confidence=n / 20) for n in np.random.default_rng(0).permutation(20)]
    page = open_report(write_run(tmp_path / "run", [*rows, make_blank_row("black")]))
    page.fill("#threshold", "70")
    assert get_texts(page, "#above .id") == ["14", "15", "16", "17"]
    assert get_texts(page, "#below .id") == ["13", "12", "11", "10"]
    assert get_texts(page, "#confidence .controls p") == ['--where "confidence >= 0.7" keeps 6 of 21 rows']
    page.fill("#threshold", "0")
    assert get_texts(page, "#below .id") == []
    assert page.inner_text("#kept-count") == "20"
    assert get_visible_ids(page)[:2] == ["19", "18"]


def test_markup_stays_text_and_fits_a_phone(open_report, tmp_path):
    markup = "'\"></script></title><img src=x onerror=document.title='run'><u>{{ 7*7 }}&amp;" + "W" * 80
    run = write_run(
        tmp_path / "<u>run",
        [make_row(markup, markup, uri=markup)],
        errors=[("bad" + markup, "<u>", markup)],
        references={markup: [markup]},
        input=markup,
        settings={"preset": markup, "prompts": [markup]},
        seconds={markup: 1.0},
    )
    write_scores(run, [markup], cider=[0.5])
    page = open_report(run, thumbnails=True)
    for selector in ".caption", ".id", ".references li":
        assert get_texts(page, selector) == [markup]
    assert page.locator("img, u").count() == 0 and page.locator("script").count() == 1
    assert page.title() == "<u>run · zsvc report"
    page.set_viewport_size({"width": 360, "height": 700})
    page.evaluate("document.querySelectorAll('details').forEach((details) => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_run_with_only_errors_shows_their_causes(open_report, tmp_path):
    errors = [(f"my clip {n}.mp4", "read", f"cannot read /data/my clip {n}.mp4: not found") for n in "abcdefg"]
    errors += [(f"{n}.webm", "decode", f"it ends at {n}.5 s of 1,200.0 s") for n in range(6)]
    errors += [("song.mp3", "decode", "no picture at https://me:hunter2@127.0.0.1/a?token=hunter2")]
    page = open_report(write_run(tmp_path / "run", [], errors, status="stopped"))
    assert "Nothing was captioned" in page.inner_text("#verdict") and page.is_visible("#unfinished")
    assert get_texts(page, ".cause summary > b") == ["7", "6", "1"] and get_texts(page, "#failed dd") == ["14"]
    assert get_texts(page, ".cause summary > span:last-child")[:2] == [
        "read cannot read …: not found",
        "decode it ends at … s of … s",
    ]
    assert "my clip a.mp4" in get_texts(page, ".cause li")[0] and "hunter2" not in page.content()


def test_rare_causes_are_counted_together(open_report, tmp_path):
    errors = [(str(n), "decode", "cause " + "x" * n) for n in range(40)]
    assert get_texts(open_report(write_run(tmp_path / "run", ROWS, errors)), ".cause summary > b") == ["1"] * 15 + [
        "25"
    ]


@pytest.mark.parametrize("rows", [[], [make_blank_row("a")], ROWS[:1]])
def test_a_run_with_at_most_one_row(open_report, tmp_path, rows):
    page = open_report(write_run(tmp_path / "run", rows))
    assert page.inner_text("#captioned dd").split()[0] == str(len(rows))
    assert len(get_visible_ids(page)) == len(rows)
    assert not {"nan", "None", "Scores"} & set(page.inner_text("body").split())


def test_a_stalled_store_costs_only_the_thumbnails(tmp_path, monkeypatch):
    has_responded = threading.Event()
    monkeypatch.setattr(thumbnails, "STALL_TIMEOUT_S", 0.1)
    monkeypatch.setattr(thumbnails.RunMedia, "resolve", lambda _, row: has_responded.wait() and [row["uri"]])
    page = Path(write_report(write_run(tmp_path / "run", ROWS))).read_text()
    has_responded.set()
    assert page.count("the media did not arrive") == 3 and "A dog sleeps." in page


def test_the_command_replaces_a_report_but_no_other_file(tmp_path, capsys):
    run = write_run(tmp_path / "run", ROWS)
    page = tmp_path / "page.html"
    (tmp_path / "references.json").write_text('{"clip1": ["a puppy naps"]}')
    for options in [], ["--references", str(tmp_path / "references.json")]:
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["report", run, "--output", str(page), "--no-thumbnails", *options])
    assert str(page) in capsys.readouterr().out and "a puppy naps" in page.read_text()
    page.write_text("mine")
    for existing in page, tmp_path:
        with pytest.raises(ZsvcError, match="not a report"):
            write_report(run, existing)
    assert page.read_text() == "mine"
    with pytest.raises(ZsvcError, match="not a run"):
        write_report(tmp_path)
    with pytest.raises(ZsvcError, match="10,000 rows"):
        write_report(run, rows=10**6)


def test_a_run_in_a_bucket(bucket, tmp_path):
    files.write_bytes(f"{bucket}/a.mp4", Path(write_video(tmp_path / "a.mp4")).read_bytes())
    nights = [{"cider": (0.4, "new")}, {"cider": (0.3, "regressed")}]
    rows = [make_row("a.mp4", uri=f"{bucket}/a.mp4")]
    run = write_nightly_run(bucket, nights, rows, references={"a": ["a puppy naps"]})
    write_scores(run, ["a.mp4"], cider=[0.3])
    assert write_report(run) == f"{run}/report.html"
    page = files.read_bytes(f"{run}/report.html").decode()
    assert page.count("data:image/webp") == 2 and "a puppy naps" in page and "got worse" in page
