"""What a night records and shows, and when it fails. Fixed captions replace the search; the rest is real."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest
import yaml

from testkit.servers import ROOT
from testkit.stored_runs import make_row, write_run
from tests.evaluation.corpora import make_corpus, write_json
from zsvc import Run, ZsvcError, run_nightly
from zsvc.evaluation.metrics.java import Tokenizer
from zsvc.report.page import write_report
from zsvc.studies import sweep_plots
from zsvc.studies.display import describe_night
from zsvc.studies.nightly_config import load_nightly_config
from zsvc.workflows import nightly

CAPTIONS, REFERENCES = make_corpus(200)
TOKENIZER = Tokenizer()  # shared, so that Java starts only for new texts


def degrade_captions(count, start=0):
    return CAPTIONS | dict.fromkeys(list(CAPTIONS)[start : start + count], "Nothing much.")


@pytest.fixture
def run_night(tmp_path, monkeypatch):
    monkeypatch.setattr(nightly, "ray_session", nullcontext)
    monkeypatch.setattr(nightly, "write_report", lambda url: write_report(url, rows=0))
    monkeypatch.setattr("zsvc.evaluation.scoring.Tokenizer", lambda: TOKENIZER)
    monkeypatch.setenv("ZSVC_COMMIT", "c0ffee")

    def run(name, captions=CAPTIONS, wall_s=100.0, cpu="one", accept=False, broken_input=None, **config):
        def write_captions(input_url, url, settings, references):
            if input_url == broken_input:
                raise ZsvcError("cannot read <it>")
            if not Run.find(url):
                info = {"settings": asdict(settings), "hardware": {"cpu": cpu}, "seconds": {"wall": wall_s}}
                rows = [make_row(item_id, text) for item_id, text in captions.items()]
                write_run(url, rows, references=REFERENCES, part_rows=1000, **info)
            return Run.open(url)

        monkeypatch.setattr(nightly, "caption_corpus", write_captions)
        config = {"datasets": {"msvd": {"input": "clips"}}, "presets": ["paper"], "metrics": "bleu4,cider"} | config
        return run_nightly(write_json(tmp_path / "config.json", config), tmp_path / "out", name, accept)

    return run


def get_regressions(night):
    """The baseline night of every regressed measure."""
    assert not night.problems
    assert night.passed == (not night.regressions)
    return {row["metric"]: row["baseline_night"] for row in night.regressions}


def test_the_history_is_parquet_with_commit_settings_hardware_speed_and_the_published_score(run_night, tmp_path):
    run_night("n1")
    run_night("n2", wall_s=80.0)
    run_night("n2")
    history = pd.read_parquet(tmp_path / "out/history").set_index(["night", "metric"])
    assert history.index.is_unique and len(history) == 8
    assert history.loc["n1", "status"].unique() == ["new"] and history.loc["n2", "status"].unique() == ["ok"]
    assert history.loc[("n2", "items_per_s"), "value"] == 2.5
    cider = history.loc[("n2", "cider")]
    assert (cider.commit, cider.hardware, cider.published, cider.change) == ("c0ffee", '{"cpu": "one"}', 0.174, 0)
    assert '"sentences": 16' in cider.settings


def test_a_loss_fails_every_night_until_it_is_accepted(run_night, tmp_path):
    run_night("n1")
    shutil.rmtree(tmp_path / "out/runs/n1")
    assert get_regressions(run_night("n2", degrade_captions(20))) == {"bleu4": "n1", "cider": "n1"}
    third = run_night("n3", degrade_captions(20))
    assert get_regressions(third) == {"bleu4": "n1", "cider": "n1"}
    assert "REGRESSED" in "\n".join(describe_night(third.rows))
    assert run_night("n3", degrade_captions(20), accept=True).passed
    assert get_regressions(run_night("n4", degrade_captions(20))) == {}


def test_the_failure_message_names_the_items_and_the_report(run_night, tmp_path):
    run_night("n1", metrics="supported")
    regression, report, advice = run_night("n2", degrade_captions(40, 100), metrics="supported").describe_failure()
    description, _, items = regression.partition(" Largest losses: ")
    assert description.startswith("msvd, paper: supported regressed to") and "since n1" in description
    assert len(set(items.split(", ")) & set(list(CAPTIONS)[100:140])) == 5
    assert report == f"Report: {tmp_path}/out/runs/n2/msvd/paper/report.html"
    assert "--accept" in advice


def test_a_first_night_with_cider_0_fails_and_cannot_be_accepted(run_night):
    for accept in (False, True):
        night = run_night("n1", degrade_captions(200), accept=accept)
        assert get_regressions(night) == {"cider": None}
    assert "cider is 0.0000, below its floor of 0.0001. Lowest scores: clip0, " in night.describe_failure()[0]
    assert get_regressions(run_night("n2", degrade_captions(200), floors={"cider": 0})) == {}


def test_a_floor_of_a_variant_overrides_that_of_the_dataset(run_night):
    datasets = {"msvd": {"input": "clips", "floors": {"supported": 0.999}}}
    variants = {"lenient": {"preset": "paper", "floors": {"supported": 0.1}}}
    degraded = degrade_captions(1)
    night = run_night("n1", degraded, datasets=datasets, variants=variants, metrics="supported")
    assert [(row["variant"], row["metric"]) for row in night.regressions] == [("paper", "supported")]
    night = run_night("n2", degraded, datasets=datasets, metrics="supported")
    assert [(row["metric"], row["floor"]) for row in night.regressions] == [("supported", 0.999)]


def test_noise_and_gains_pass(run_night):
    run_night("n1", degrade_captions(20))
    night = run_night("n2", degrade_captions(23, start=100))
    assert get_regressions(night) == {} and night.rows[1]["change"] < -0.01 * night.rows[1]["value"]
    assert get_regressions(run_night("n3")) == {}


def test_small_losses_accumulate(run_night):
    regressions = [get_regressions(run_night(f"n{number}", degrade_captions(2 * number))) for number in range(5)]
    assert regressions[1] == {} and next(filter(None, regressions))["cider"] == "n0"


def test_missing_items_fail_the_night_though_every_listed_item_was_scored(run_night):
    run_night("n1")
    night = run_night("n2", dict(list(CAPTIONS.items())[1:]))
    assert get_regressions(night) == {"coverage": "n1"}
    assert night.describe_failure()[0].endswith("No longer scored: clip0")


def test_speed_is_compared_only_on_the_same_hardware_and_beyond_its_slack(run_night):
    run_night("n1")
    assert get_regressions(run_night("n2", wall_s=110.0)) == {}
    assert get_regressions(run_night("n3", wall_s=900.0, cpu="another")) == {}
    assert get_regressions(run_night("n4", wall_s=200.0)) == {"items_per_s": "n2"}


def test_scores_with_and_without_a_bank_are_never_compared(run_night):
    with_bank = {"presets": [], "variants": {"mine": {"bank": "a-bank"}}}
    first = run_night("n1", **with_bank)
    assert {(row["label"], row["published"]) for row in first.rows} == {("with a caption bank", None)}
    assert describe_night(first.rows)[0] == "msvd, mine (with a caption bank)"
    second = run_night("n2", degrade_captions(100), presets=[], variants={"mine": {}})
    assert {row["status"] for row in second.rows} == {"new"}
    assert get_regressions(run_night("n3", degrade_captions(50), **with_bank)) == {"bleu4": "n1", "cider": "n1"}


def test_a_failed_run_does_not_affect_others_and_is_retried_by_repeating_the_night(run_night, tmp_path):
    datasets = {"first": {"input": "missing"}, "second": {"input": "clips"}}
    night = run_night("n1", datasets=datasets, broken_input="missing")
    assert night.problems == ["first, paper: cannot read <it>"]
    assert [(row["dataset"], row["status"]) for row in night.rows[:2]] == [("first", "regressed"), ("second", "new")]
    assert run_night("n1", datasets=datasets).passed
    assert "Night n1 passed" in (tmp_path / "out/index.html").read_text()


def test_the_index_shows_the_verdict_the_trends_and_links_to_the_reports(run_night, tmp_path, browser_page):
    options = {"datasets": {"msvd": {"input": "clips"}, "other": {"input": "more"}}, "metrics": "supported"}
    run_night("n1", **options)
    run_night("n2", **options)
    shutil.rmtree(tmp_path / "out/runs/n1")
    run_night("n3", degrade_captions(40), broken_input="more", **options)

    page = browser_page
    page.goto((tmp_path / "out/index.html").as_uri())
    verdict = page.inner_text("#verdict")
    assert "Night n3 failed" in verdict and "cannot read <it>" in verdict
    assert "supported regressed" in verdict and "Largest losses: clip" in verdict
    trend = page.locator("#trends figure.regressed", has_text="Supported")
    assert [circle.get_attribute("class") for circle in trend.locator("circle").all()] == ["new", "ok", "regressed"]
    assert page.locator("#nights td:nth-child(2)").all_inner_texts() == ["failed", "passed", "passed"]
    assert [row.locator("a").count() for row in page.locator("#nights tbody tr").all()] == [1, 2, 0]
    page.click("#verdict a")
    assert "Night n3 got worse" in page.inner_text("#verdict")


def test_a_foreign_directory_is_refused_and_a_foreign_index_page_is_kept(run_night, tmp_path):
    index_path = tmp_path / "out/index.html"
    index_path.parent.mkdir()
    index_path.write_text("mine")
    with pytest.raises(ZsvcError, match="not a nightly directory"):
        run_night("n1")
    (tmp_path / "out/history").mkdir()  # as in a directory that was written without a manifest
    assert run_night("n1", metrics="supported").passed
    assert index_path.read_text() == "mine"
    assert json.loads((tmp_path / "out/zsvc-nightly.json").read_text())["problems"] == {}


def test_a_sweep_runs_every_setting_once_and_plots_banks_separately(run_night, monkeypatch):
    plots = []
    monkeypatch.setattr(sweep_plots, "plot_panels", lambda _, panels, ticks, **__: plots.append((panels, ticks)))
    sweep = {"seed": [2, 0], "bank": [None, "b"]}
    night = run_night("n1", presets=[], variants={"mine": {"seed": 1}}, sweep=sweep, metrics="cider")
    names = [row["variant"] for row in night.rows if row["metric"] == "cider"]
    assert names == ["mine", "mine+seed=2", "mine+seed=0", "mine+bank=b"]
    (seed_panels, seed_ticks), (bank_panels, _) = plots
    assert seed_ticks == ["0", "1", "2"]
    assert [row["variant"] for row in seed_panels["CIDEr-D"].values()] == ["mine+seed=0", "mine", "mine+seed=2"]
    assert (list(bank_panels["CIDEr-D"]), list(bank_panels["CIDEr-D, with a caption bank"])) == ([0], [1])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"preset": "paper"}, "Did you mean 'presets'"),
        ({"sweep": {"sentence": [1]}}, "Did you mean 'sentences'"),
        ({"sweep": {"sentences": [1, 0]}}, "Bad setting sentences=0"),
        ({"sweep": {"seed": list(range(2000))}}, "more than 1,000 runs"),
        ({"metrics": "cidre"}, "Did you mean 'cider'"),
        ({"floors": {"cidre": 0.1}}, "Did you mean 'cider'"),
        ({"floors": {"meteor": 0.1}}, "meteor has a floor but is not in `metrics`"),
        ({"variants": {"mine": {"floors": {"cider": "high"}}}}, "floors.cider='high'"),
        ({"datasets": {"../up": {"input": "clips"}}}, "should match pattern"),
        ({"datasets": {"a": {"input": "${ZSVC_UNSET}/clips"}}}, "ZSVC_UNSET"),
    ],
)
def test_a_bad_configuration_is_refused_before_any_work(run_night, tmp_path, config, message):
    with pytest.raises(ZsvcError, match=message):
        run_night("n1", **config)
    assert not (tmp_path / "out").exists()


def test_the_shipped_configurations_plan_their_runs_and_the_schedule_supplies_their_variables(monkeypatch):
    job = yaml.safe_load((ROOT / "cluster/nightly.yaml").read_text())["spec"]["jobTemplate"]
    for variable in job["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    script, config = (ROOT / Path(path).relative_to("/opt/zsvc") for path in job["entrypoint"].split()[1:3])
    runs, _ = load_nightly_config(str(config)).plan_runs()
    assert script.exists() and len(runs) == 12
    assert {run.variant for run in runs} == {"default", "paper", "zerocap", "magic"}
    for name in ("ablations", "small"):
        runs, sweeps = load_nightly_config(str(ROOT / f"jobs/nightly-{name}.yaml")).plan_runs()
        assert len(runs) > len(sweeps) > 0
