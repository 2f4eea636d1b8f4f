"""The S3 server of the benchmarks."""

import sys
from contextlib import contextmanager

from testkit.servers import MINIO, serve_s3


@contextmanager
def serve_minio_bucket(directory, name):
    """Unlike the tests, a benchmark does not fall back on moto, which is several times slower."""
    if not MINIO:
        sys.exit("MinIO is not installed. .ci/run installs it into .tools.")
    with serve_s3(directory) as server:
        server.create_client().create_bucket(Bucket=name)
        yield
