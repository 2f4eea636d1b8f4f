"""`splits.parquet`: each test caption with its subset, and the training count of the pair of nouns that decided it."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvc.errors import ZsvcError
from zsvc.store import files
from zsvc.store.artifact import ArtifactFormat, OutputDirectory, check_known_keys, to_stored_json
from zsvc.store.tables import read_table, write_table

SPLITS_FORMAT = ArtifactFormat(
    kind="splits",
    manifest_name="splits.json",
    keys=("train", "test", "reading", "tagger", "lemmas", "sizes"),
    required_keys=("reading", "sizes"),
)
NORMAL = "normal"
FEW_SHOT = "few_shot"
ZERO_SHOT = "zero_shot"
SUBSETS = (NORMAL, FEW_SHOT, ZERO_SHOT)
SPLITS = pa.schema(
    [
        ("id", pa.string()),
        ("caption", pa.string()),
        ("subset", pa.string()),
        ("pair", pa.list_(pa.string())),  # null, as is pair_count, with fewer than two distinct nouns
        ("pair_count", pa.int64()),
    ]
)
FREQUENCIES = {"0": 0, "1-2": 2, "3-10": 10, "11-100": 100, "101-1k": 1000, ">1k": np.inf}  # each band's maximum count


@dataclass(frozen=True)
class Splits:
    rows: pa.Table  # with the schema SPLITS
    manifest: dict[str, Any]  # the contents of splits.json

    def get_subset_masks(self) -> dict[str, np.ndarray]:
        """A boolean row mask for each subset."""
        names = self.rows["subset"].to_numpy()
        masks = {name: names == name for name in SUBSETS}
        if self.manifest["reading"]["few_includes_zero"]:
            masks[FEW_SHOT] |= masks[ZERO_SHOT]
        return masks

    def get_band_masks(self) -> dict[str, np.ndarray]:
        """A boolean row mask for each band of FREQUENCIES."""
        counts = self.rows["pair_count"]
        band_indices = np.searchsorted(list(FREQUENCIES.values()), counts.fill_null(0).to_numpy())
        has_pair = pc.is_valid(counts).to_numpy()
        return {name: has_pair & (band_indices == index) for index, name in enumerate(FREQUENCIES)}

    def write(self, directory_url: str) -> None:
        table = self.rows.replace_schema_metadata({"splits": json.dumps(to_stored_json(self.manifest))})
        write_table(files.join(directory_url, "splits.parquet"), table)


def find_splits(url: str) -> Splits | None:
    """Read splits.parquet, given its URL or its directory's. None when the file does not exist."""
    url = files.make_absolute(url)
    is_directory = not url.endswith(".parquet")
    table = read_table(files.join(url, "splits.parquet") if is_directory else url)
    if table is None:
        return None
    if b"splits" not in table.schema.metadata:
        raise ZsvcError(f"{files.redact(url)} is not the splits.parquet that `zsvc splits` writes.")
    if is_directory:
        OutputDirectory(url, SPLITS_FORMAT).read_manifest()  # refuses a newer format and unknown keys
    manifest = json.loads(table.schema.metadata[b"splits"])
    check_known_keys(url, manifest, ("format_version", *SPLITS_FORMAT.keys))
    return Splits(table, manifest)
