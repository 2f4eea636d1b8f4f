import pytest

from tests.stored.relocation import restore_stored_data


@pytest.fixture
def stored(tmp_path):
    """A writable copy of what release 876e5a5 stored; write_v1.py shows how each directory was made."""
    root = tmp_path.resolve() / "stored"
    restore_stored_data(root)
    return root
