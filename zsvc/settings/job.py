"""Settings that say how a job runs. They may differ when a run resumes.

They leave the method unchanged, but not every caption: `device` selects the precision under `precision=auto`, and
below float32 the rounding depends on which items share a batch.
"""

from dataclasses import dataclass
from typing import Literal

from zsvc.settings.field import setting


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    batch_size: int | None = setting(
        None, "Items searched at once on a device; by default as many as fit in memory.", ge=1
    )
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "Where models run; `auto` takes GPUs if there are any.")
    compile: bool = setting(False, "Fuse the layers and the optimiser with torch.compile. For GPUs.")
    model_workers: int | None = setting(
        None, "Model actors; by default one a GPU, or one for about 8 cores. More share the GPUs.", ge=1
    )
    decode_workers: int | None = setting(None, "Decode actors; by default enough to feed the model actors.", ge=1)
    worker_timeout_s: float = setting(
        1800.0, "Seconds to wait for a node while a stage has no worker on any. Loading models does not count.", gt=0
    )
    commit_interval_s: float = setting(15.0, "Seconds between writes of finished work.", gt=0, le=3600)
    store_patience_s: float = setting(300.0, "Seconds to retry requests to a store that has stopped responding.", ge=0)
    max_failed_share: float = setting(0.5, "The job exits non-zero when a larger fraction of items fails.", ge=0, le=1)
