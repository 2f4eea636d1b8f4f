"""Writes the records of the `zsvc` logger to standard error as plain lines, with credentials redacted."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("zsvc")


class _RedactingHandler(logging.Handler):
    """Redacts each record in place, for later handlers too. Writes it only if no other handler will receive it."""

    def emit(self, record: logging.LogRecord) -> None:
        from zsvc.store.urls import redact

        try:
            record.msg = redact(self.format(record))  # includes any traceback
            record.args = None
            record.exc_info = None
            record.exc_text = None
            record.stack_info = None
            uses_root_handlers = logger.propagate and logging.getLogger().hasHandlers()
            if logger.handlers == [self] and not uses_root_handlers:
                # sys.stderr is read for each record, because a live progress bar replaces it.
                print(record.msg, file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


_handler = _RedactingHandler()


def enable_default_logging() -> None:
    """Show progress (INFO) to Python callers. Their own handlers, and their level for `zsvc`, take priority."""
    if _handler not in logger.handlers:
        logger.handlers.insert(0, _handler)  # first, so that the caller's handlers receive redacted records
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Show INFO while a command runs, even if a library has added a handler to the root logger."""
    previous_level = logger.level
    previous_propagate = logger.propagate
    previous_handlers = logger.handlers
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.handlers = [_handler]
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate
        logger.handlers = previous_handlers
