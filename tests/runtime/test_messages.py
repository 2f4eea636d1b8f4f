import weakref

import numpy as np
import pyarrow as pa

from zsvc.runtime.messages import decode_bundles, encode_bundle


def test_bundles_keep_their_messages_in_order():
    generator = np.random.default_rng(0)
    bundles = [[generator.random((row_count, 3), np.float32) for row_count in range(size)] for size in (3, 0, 1, 5)]
    table = pa.concat_tables(map(encode_bundle, bundles))
    table.validate(full=True)
    expected = [array.tolist() for bundle in bundles for array in bundle]
    assert [array.tolist() for array in decode_bundles(table)] == expected


def test_encoding_a_bundle_keeps_no_reference_to_its_arrays():
    frames = np.zeros(1000, np.uint8)
    reference = weakref.ref(frames)
    encode_bundle([frames])
    del frames
    assert reference() is None
