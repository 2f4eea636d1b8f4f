"""The nightly history: `OUTPUT/history/NIGHT.parquet`, with one row per dataset, variant and measure."""

import json
from typing import Any

import pyarrow as pa

from zsvc.store import files
from zsvc.store.artifact import check_known_keys
from zsvc.store.tables import FORMAT_VERSION, read_table, write_table

# Measures that are stored in the `metric` column beside the metrics
COVERAGE = "coverage"
SPEED = "items_per_s"

HISTORY = pa.schema(
    [
        ("night", pa.string()),
        ("started", pa.timestamp("us", "UTC")),  # of the night's first attempt; it orders the nights
        ("dataset", pa.string()),
        ("variant", pa.string()),
        ("metric", pa.string()),
        ("value", pa.float64()),
        ("interval", pa.list_(pa.float64())),
        ("items", pa.int64()),
        ("expected", pa.int64()),
        ("basis", pa.string()),  # with `label`, what must be equal for two nights to be compared
        ("label", pa.string()),
        ("published", pa.float64()),
        ("status", pa.string()),  # new, ok, regressed or accepted
        ("baseline_night", pa.string()),
        ("change", pa.float64()),  # since the baseline night, on the items that both scored
        ("p_value", pa.float64()),  # adjusted for all of the night's comparisons
        ("preset", pa.string()),
        ("run", pa.string()),
        ("commit", pa.string()),
        ("settings", pa.string()),  # JSON
        ("hardware", pa.string()),  # JSON
        ("floor", pa.float64()),  # a lower value has regressed, with or without a baseline
        ("worst_items", pa.list_(pa.string())),  # for a regressed measure, the ids that contributed most
    ]
)

type HistoryRow = dict[str, Any]


def get_run_path(row: HistoryRow) -> str:
    """The directory of a row's run, relative to the nightly's output directory."""
    return f"runs/{row['night']}/{row['dataset']}/{row['variant']}"


def get_scores_path(row: HistoryRow) -> str:
    """The copy of a run's per-item scores, which lets later nights be compared with a run that was deleted."""
    return f"scores/{row['night']}/{row['dataset']}/{row['variant']}.parquet"


def is_below_floor(row: HistoryRow) -> bool:
    return row["floor"] is not None and row["value"] is not None and row["value"] < row["floor"]


def read_history(output_directory: str) -> pa.Table:
    """Every night in a nightly's output directory, oldest first."""
    directory = f"{output_directory}/history"
    with files.translate_errors("list", output_directory):
        names = [name for name in files.list_names(directory) if name.endswith(".parquet")]
    nights = [read_table(f"{directory}/{name}") for name in names]
    history = pa.concat_tables([HISTORY.empty_table(), *nights], promote_options="default")
    check_known_keys(directory, history.column_names, HISTORY.names)
    return history.sort_by("started")


def write_night(output_directory: str, night: str, rows: list[HistoryRow]) -> None:
    write_table(f"{output_directory}/history/{night}.parquet", pa.Table.from_pylist(rows, HISTORY))


def link_run(run_url: str, night: str, dataset: str, variant: str) -> None:
    """Record in a run which series of the history it belongs to."""
    link = {"format_version": FORMAT_VERSION, "night": night, "dataset": dataset, "variant": variant}
    files.write_bytes(f"{run_url}/scores/nightly.json", json.dumps(link).encode())


def read_trend(run_url: str) -> pa.Table | None:
    """The history of a run's dataset, variant and label, up to its own night. None for a run outside a nightly."""
    link_url = f"{run_url}/scores/nightly.json"
    try:
        link = json.loads(files.read_bytes(link_url))
    except FileNotFoundError:
        return None
    check_known_keys(link_url, link, ("format_version", "night", "dataset", "variant"))
    output_directory = files.make_absolute(run_url).rsplit("/", 4)[0]  # see `get_run_path`
    history = read_history(output_directory).to_pylist()
    series = [row for row in history if (row["dataset"], row["variant"]) == (link["dataset"], link["variant"])]
    own_row = next((row for row in series if row["night"] == link["night"]), None)
    if own_row is None:
        return None
    rows = [row for row in series if row["started"] <= own_row["started"] and row["label"] == own_row["label"]]
    return pa.Table.from_pylist(rows, HISTORY)
