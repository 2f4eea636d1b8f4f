"""Shows a job's progress: a live bar on a terminal, and log lines anywhere else."""

import logging
import sys
import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as ProgressBar
from rich.table import Column

logger = logging.getLogger(__name__)

MIN_ITEMS_FOR_RATE = 16  # the first items finish together, as a batch, so fewer give no estimate of the rate


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def escape_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


class Progress:
    def __init__(self, verb: str, log_interval_s: float = 15.0) -> None:
        self._verb = verb
        self._log_interval_s = log_interval_s
        self._start_time = time.monotonic()
        self._log_time = self._start_time
        self.ready_time: float | None = None  # when start-up ended, so that it does not count against the rate
        self._initial_done = 0  # the items that do not count toward the rate
        self._line = ""
        self._bar = None
        if sys.stderr.isatty():
            text_column = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False))
            columns = (BarColumn(bar_width=24, table_column=Column(no_wrap=True)), text_column)
            self._bar = ProgressBar(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4)
            self._task = self._bar.add_task("starting", total=None)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()
        if self._line:
            logger.info(self._line)

    def clear(self) -> None:
        """Do not log the latest line again on exit."""
        self._line = ""

    def reset_rate(self, done: int) -> None:
        """Estimate the rate from the items after the first `done`, as when the number of workers has changed."""
        self._initial_done = done
        self.ready_time = time.monotonic()

    def update(self, done: int, total: int | None, failed: int = 0, note: str = "", details: str = "") -> None:
        """`done` includes `failed`. `total` is None while it is unknown. `details` ends the line."""
        now = time.monotonic()
        fields = [f"{self._verb} {done - failed:,}" + (f" of {total:,}" if total else "")]
        if failed:
            fields.append(f"{failed:,} failed")
        if note:
            fields.append(note)
        timed_count = done - self._initial_done
        if timed_count and timed_count >= min(MIN_ITEMS_FOR_RATE, total or MIN_ITEMS_FOR_RATE):
            rate = timed_count / max(now - (self.ready_time or self._start_time), 1e-3)
            fields.append(f"{rate:,.2f} items/s" if rate >= 0.1 else f"{1 / rate:,.0f} s an item")
            if total:
                fields.append(f"{format_duration(max(0, total - done) / rate)} left")
        fields.append(f"{format_duration(now - self._start_time)} elapsed")
        self._line = ", ".join(fields) + (f"; {details}" if details else "")
        if self._bar:
            self._bar.update(self._task, completed=done, total=total if done else None, description=self._line)
        elif now - self._log_time >= self._log_interval_s:
            self._log_time = now
            logger.info(self._line)
