"""Measures the CPU time and memory of whole meshfold processes, at a usual size and at ten times that."""

from planning import cubed, measure

MESH = "plan softmax -t examples/large_mesh.toml -i x=16384x1024:bf16 --set chip.array.shape="
PAIRS = {
    "`plan` a matmul: 4,096, then 40,960 along each axis": [
        f"plan matmul -t wormhole {cubed(size)}" for size in (4096, 40960)
    ],
    "the same from Triton": [
        f"plan examples/triton_matmul.py:matmul -t wormhole {cubed(size)}" for size in (4096, 40960)
    ],
    "`plan` a softmax: 1,024 cores, then 10,240": [MESH + shape for shape in ("32x32", "128x80")],
    "`run` a softmax: 4 million elements, then 42": [
        f"run softmax -t wormhole -i x={rows}x2048:bf16" for rows in (2048, 20480)
    ],
}


def main() -> None:
    print("| Measured | CPU seconds | Peak MB |\n|---|---|---|")
    for label, commands in PAIRS.items():
        usual, large = (measure(["-m", "meshfold", *command.split(), "--no-cache"], repeats=1) for command in commands)
        print(f"| {label} | {usual[0]:.0f}, then {large[0]:.0f} | {usual[1]:,.0f}, then {large[1]:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
