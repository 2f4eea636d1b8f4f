"""The tables in a run directory."""

import pyarrow as pa

SENTENCE = pa.struct(
    [
        ("text", pa.string()),  # with its prompt
        ("tokens", pa.int32()),  # the number generated
        ("clip_score", pa.float32()),
        ("log_prob", pa.float32()),
    ]
)

# What a row was made from. With `uri`, it tells a resume whether the item has changed.
CONTENT = pa.schema(
    [
        ("span", pa.string()),  # "START,END" in seconds, as the input asked; null for the whole file
        ("fingerprint", pa.string()),  # size and version of the file, or of its shard
        ("digest", pa.string()),  # of the media's bytes
    ]
)

CAPTIONS = pa.schema(
    [
        ("id", pa.string()),
        ("uri", pa.string()),
        ("segment", pa.int32()),  # from 0; (id, segment) is unique
        ("start_s", pa.float64()),  # null for images
        ("end_s", pa.float64()),
        ("caption", pa.string()),  # empty for a blank segment
        ("origin", pa.string()),  # "generated", or "bank" for a caption taken from a caption bank
        ("clip_score", pa.float32()),
        ("keyframe_times_s", pa.list_(pa.float64())),
        ("sentences", pa.list_(SENTENCE)),
        # The remaining columns are null in parts that were written without them.
        ("confidence", pa.float32()),
        ("flags", pa.list_(pa.string())),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("fps", pa.float32()),
        ("motion", pa.float32()),
        ("brightness", pa.float32()),
        ("sharpness", pa.float32()),
        ("metadata", pa.string()),  # a JSON object of the input's other columns; `Run.metadata_schema` has their types
        ("job_id", pa.string()),
        ("captioned_at", pa.timestamp("us", "UTC")),
        *CONTENT,
    ]
)

EMBEDDINGS = pa.schema(
    [
        ("id", pa.string()),
        ("segment", pa.int32()),
        ("keyframe_embeddings", pa.list_(pa.list_(pa.float32()))),  # a unit vector a keyframe; none if it is blank
    ]
)

ERRORS = pa.schema([("id", pa.string()), ("uri", pa.string()), ("stage", pa.string()), ("message", pa.string())])

REFERENCES = pa.schema([("id", pa.string()), ("references", pa.list_(pa.string()))])

MISSING = pa.schema([("id", pa.string()), ("uri", pa.string())])  # stored items that the input no longer has

# Under `_resume/`, for the next job on the same directory.
MEMBERS = REFERENCES.append(pa.field("shard", pa.string()))  # the items that were read from shards
FINISHED_SHARDS = pa.schema([("id", pa.string()), CONTENT.field("fingerprint")])
SEGMENTS = CAPTIONS.append(EMBEDDINGS.field("keyframe_embeddings"))  # of items that are not complete yet
