"""ZigZag's search for a 4096-cubed matmul on its bundled TPU-like core: the unit of planning time."""

import logging
import tempfile
from pathlib import Path

import zigzag
from zigzag.api import get_hardware_performance_zigzag

LAYER = {
    "id": 0,
    "operator_type": "Gemm",
    "equation": "O[b][k]+=I[b][c]*W[c][k]",
    "loop_dims": ["B", "C", "K"],
    "loop_sizes": [4096, 4096, 4096],
    "operand_precision": {"W": 8, "I": 8, "O": 16, "O_final": 8},
    "operand_source": {"I": 0, "W": 0},
}

if __name__ == "__main__":
    import yaml

    logging.disable(logging.INFO)
    inputs = Path(zigzag.__file__).parent / "inputs"
    with tempfile.TemporaryDirectory() as folder:
        (workload := Path(folder, "matmul.yaml")).write_text(yaml.safe_dump([LAYER]))
        hardware, mapping = (str(inputs / kind / "tpu_like.yaml") for kind in ("hardware", "mapping"))
        get_hardware_performance_zigzag(
            str(workload), hardware, mapping, dump_folder=folder, loma_show_progress_bar=False
        )
