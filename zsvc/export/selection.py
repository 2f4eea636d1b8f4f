"""Selects the rows of an export, and counts the rows that each filter removes."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from zsvc.errors import ZsvcError
from zsvc.export.rows import ExportRows
from zsvc.export.run_tables import SIGNAL_COLUMNS
from zsvc.store import files
from zsvc.text import suggest_name

_NUMERIC_COLUMNS = ("confidence", "clip_score", "words", "duration_s", "start_s", "end_s", "segment", *SIGNAL_COLUMNS)


class Selection:
    def __init__(self, rows: ExportRows) -> None:
        self.rows = rows
        self.is_kept = np.ones(len(rows), dtype=bool)
        self.removed: dict[str, int] = {}  # row counts by reason, in the order of the filters

    def __len__(self) -> int:
        return int(self.is_kept.sum())

    def get_row_indices(self, split: str | None = None) -> np.ndarray:
        """The kept rows of one split, or of all."""
        if split is None:
            return np.flatnonzero(self.is_kept)
        return np.flatnonzero(self.is_kept & (self.rows.split_indices == self.rows.split_names.index(split)))

    def iter_batches(self, split: str | None = None) -> Iterator[pa.Table]:
        return self.rows.iter_batches(self.get_row_indices(split))

    def count_splits(self) -> dict[str, int]:
        return {split: len(self.get_row_indices(split)) for split in self.rows.split_names}

    def remove(self, reason: str, rows: np.ndarray | list[int], *, report_zero: bool = False) -> None:
        """`rows` is a mask or indices. A row is counted only for the first reason that removes it."""
        count = int(self.is_kept[rows].sum())
        self.is_kept[rows] = False
        if count or report_zero:
            self.removed[reason] = self.removed.get(reason, 0) + count

    def drop_uncaptioned(self, keep_blank: bool) -> None:
        is_blank = self.rows.captions.get_flag_mask("blank")
        if not keep_blank:
            self.remove("blank", is_blank)
        self.remove("empty caption", (self._get_values("words") == 0) & ~is_blank)

    def drop_images(self) -> None:
        self.remove("an image, which has no times", np.isnan(self._get_values("duration_s")))

    def apply_limits(self, minimum: Mapping[str, float], maximum: Mapping[str, float]) -> None:
        for limits, operator, is_beyond in (minimum, "<", np.less), (maximum, ">", np.greater):
            for name, limit in limits.items():
                if not isinstance(limit, int | float) or not np.isfinite(limit):
                    raise ZsvcError(f"the limit on {name} must be a finite number, not {limit!r}")
                values = self._get_values(name)
                self.remove(f"{name} {operator} {limit:g}", is_beyond(values, float(limit)), report_zero=True)
                self.remove(f"no {name}", np.isnan(values))

    def apply_condition(self, text: str) -> None:
        """Keep the rows for which the SQL condition `text` is true."""
        from zsvc.export.condition import SqlCondition  # only --where pays for importing DuckDB

        condition = SqlCondition(text, self.rows.schema)
        row_indices = self.get_row_indices()
        chunks = [chunk for batch in self.iter_batches() for chunk in condition.evaluate(batch).chunks]
        results = pa.chunked_array(chunks, pa.bool_())
        display_text = files.redact(" ".join(text.split()))
        self.remove(f"not ({display_text})", row_indices[~results.fill_null(True).to_numpy()], report_zero=True)
        self.remove(f"({display_text}) is null", row_indices[results.is_null().to_numpy()])

    def check_not_empty(self) -> None:
        if not len(self):
            counts = "; ".join(f"{reason}: {count:,}" for reason, count in self.removed.items())
            raise ZsvcError(f"nothing was written, as all {len(self.rows):,} rows were removed ({counts})")

    def _get_values(self, name: str) -> np.ndarray:
        if name in self.rows.scores:
            return self.rows.scores[name]
        if name in _NUMERIC_COLUMNS:
            return self.rows.captions.get_values(name)
        names = [*_NUMERIC_COLUMNS, *self.rows.scores]
        raise ZsvcError(
            f"--min and --max cannot filter this run by {name!r}.{suggest_name(name, names)} They take "
            f"{', '.join(names)}. `zsvc evaluate` adds metrics, and --where filters by any column."
        )
