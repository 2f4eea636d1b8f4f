"""Copies the stored data, and replaces the directory in which it was written by that of the copy.

Nothing else changes: schemas, row groups and tensors stay as release 876e5a5 wrote them.
"""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.stored.weights import serialize_safetensors, write_weights

STORED_DIRECTORY = Path(__file__).with_name("v1")
ORIGINAL_ROOT = "/tmp/zsvc-stored-v1"


def restore_stored_data(root):
    shutil.copytree(STORED_DIRECTORY, root, dirs_exist_ok=True)
    relocate_by_suffix = {".json": relocate_json, ".parquet": relocate_parquet, ".safetensors": relocate_safetensors}
    for path in root.rglob("*"):
        # An export records the sizes of its files, and nothing reads the paths in it.
        if path.suffix in relocate_by_suffix and not path.is_relative_to(root / "export"):
            relocate_by_suffix[path.suffix](path, str(root))
    write_weights(root / "models")


def replace_root(value, root):
    return json.loads(json.dumps(value).replace(ORIGINAL_ROOT, root))


def relocate_json(path, root):
    path.write_bytes(path.read_bytes().replace(ORIGINAL_ROOT.encode(), root.encode()))


def relocate_parquet(path, root):
    parquet_file = pq.ParquetFile(pa.BufferReader(path.read_bytes()))
    schema = parquet_file.schema_arrow
    metadata = {key.decode(): value.decode() for key, value in (schema.metadata or {}).items()}
    new_schema = schema.with_metadata(replace_root(metadata, root))
    row_groups = [parquet_file.read_row_group(index) for index in range(parquet_file.num_row_groups)]
    new_row_groups = [
        pa.table([relocate_column(column, root) for column in row_group.columns], schema=new_schema)
        for row_group in row_groups
    ]
    if new_row_groups != row_groups or ORIGINAL_ROOT in str(metadata):
        with pq.ParquetWriter(path, new_schema, write_page_checksum=True) as writer:
            for row_group in new_row_groups:
                writer.write_table(row_group)


def relocate_column(column, root):
    if column.type not in (pa.string(), pa.large_string()):
        return column
    return pa.array(replace_root(column.to_pylist(), root), column.type)


def read_safetensors(path):
    """The JSON header and the tensors' bytes."""
    content = path.read_bytes()
    data_offset = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:data_offset]), content[data_offset:]


def relocate_safetensors(path, root):
    header, data = read_safetensors(path)
    path.write_bytes(serialize_safetensors(replace_root(header, root), data))
