"""Changes to a conformance model's `Weights`, for `harness.TestCase.altered`."""

import numpy as np

from conformance.formats import F16, F32
from conformance.gguf_writer import Tensor


def values(tensor):
    return tensor.data.view(f"<f{tensor.format.block_bytes}").reshape(tensor.shape[::-1])


def stored(array, format=F16):
    return Tensor(array.shape[::-1], format, format.encode(array.ravel()))


def blocks(w, name):
    """The `blk.N.` of each block that has this tensor."""
    return [key.removesuffix(name) for key in w.tensors if key.endswith(f".{name}")]


def fuse(w, parts, whole, axis):
    for suffix, format, shift in [("weight", F16, 0), ("bias", F32, 1)]:
        for block in blocks(w, f"{parts[0]}.{suffix}"):
            arrays = [values(w.tensors.pop(f"{block}{part}.{suffix}")) for part in parts]
            w.add(f"{block}{whole}.{suffix}", stored(np.concatenate(arrays, axis + shift), format))


def remove(w, *names):
    """Takes keys and tensors out, wherever their names contain one of these."""
    for table in (w.metadata, w.tensors):
        for key in [key for key in table if any(name in key for name in names)]:
            del table[key]


def keys(settings):
    return lambda w: w.describe(settings)
