"""NumPy's .npz files."""

import io
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np


def npz_bytes(arrays: Mapping[str, Any]) -> bytes:
    """`np.savez` takes the names as keywords, so it would mistake a tensor called `file` for its own argument."""
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return stream.getvalue()
