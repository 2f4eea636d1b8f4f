"""Caption large video corpora without paired training data."""

import os
from importlib import import_module
from typing import Any

# torch's OpenMP runtime reads this when it is imported. With its default of 300,000, a thread spins for milliseconds
# at each barrier while its peer is descheduled, so on busy cores two threads are several times slower than one.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

# Loaded on first use, so that `zsvc --help` and `import zsvc.search` do not pay for Ray or torch.
_EXPORTS = {
    "ZsvcError": "zsvc.errors",
    "Settings": "zsvc.settings",
    "load_settings": "zsvc.settings.load",
    "caption_files": "zsvc.api",
    "FileCaptioner": "zsvc.api",
    "build_bank": "zsvc.workflows.bank",
    "caption_corpus": "zsvc.workflows.caption",
    "caption_dataset": "zsvc.runtime.dataset_stages",
    "estimate_job": "zsvc.workflows.dry_run",
    "get_status": "zsvc.workflows.status",
    "evaluate_captions": "zsvc.workflows.evaluate",
    "compare_runs": "zsvc.workflows.compare",
    "run_nightly": "zsvc.workflows.nightly",
    "make_splits": "zsvc.workflows.splits",
    "extract_features": "zsvc.workflows.features",
    "train_captioner": "zsvc.workflows.train",
    "train_language": "zsvc.workflows.train",
    "study_image_sets": "zsvc.workflows.image_sets",
    "Run": "zsvc.store.run",
    "load_references": "zsvc.corpus",
    "pack_shards": "zsvc.corpus.pack",
    "write_report": "zsvc.report.page",
    "export_captions": "zsvc.workflows.export",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'zsvc' has no attribute {name!r}")
    import_module("zsvc.logs").enable_default_logging()
    return getattr(import_module(_EXPORTS[name]), name)
