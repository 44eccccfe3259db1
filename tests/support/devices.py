"""Device files in IBM's `ktdf_arch` dialect, with the structures that the reader must tell apart."""

from functools import cache
from pathlib import Path

from meshfold.machine.device_file import as_machine_file
from meshfold.machine.load import parse_machine

TWO_CORES = Path("examples/spyre/device.mlir").read_text()


def through(outer, inner, kind):
    """A unit for each direction between two memories."""
    return f"""
    %{kind}_in = exec_unit {{kind = "{kind}LU"}}
    %{kind}_out = exec_unit {{kind = "{kind}SU"}}
    datapath %{outer} to %{kind}_in : memory, exec_unit
    datapath %{kind}_in to %{inner} : exec_unit, memory
    datapath %{inner} to %{kind}_out : memory, exec_unit
    datapath %{kind}_out to %{outer} : exec_unit, memory"""


SIMD = "{ktdf_arch.feature.compute, ktdf_arch.feature.simd = {lanes = #ktdf_arch.map<f32 = 4, f16 = 8>}}"
CORELET = f"""
    group share(%l1) {{
      %simd = exec_unit {{kind = "SIMD", ktdf_arch.features = {SIMD}}}
      datapath %l1 to %simd : memory, exec_unit
      datapath %simd to %l1 : exec_unit, memory
    }}"""
CORE = f"""
  group {{kind = "core"}} share(%l2) {{
    %l1 = memory {{kind = "L1", size = 65536}}{through("l2", "l1", "L2")}{CORELET * 2}
  }}"""
EXTRA_LEVEL = f"""
ktdf_arch.device @extra_level {{
  %ddr = memory {{kind = "DDR"}}
  %l2 = memory {{kind = "L2", size = 1048576}}{through("ddr", "l2", "MNI")}{CORE * 2}
}}"""
"""The cores share a second memory, and each has two corelets that read and write its scratchpad themselves."""

JOINED = (
    TWO_CORES.replace("group @core0", "%in0, %out0 = group @core0")
    .replace("group @core1", "%in1, %out1 = group @core1")
    .replace("memory\n  }", "memory\n    yield %fetch, %flush\n  } -> exec_unit, exec_unit")
    .rstrip("}\n")
    + """
  %ring:4 = switch [4] {connectivity = sparse<[[0, 1], [2, 3]], true> : tensor<4x4xi1>}
  datapath %out0 to %ring#0 : exec_unit, port
  datapath %ring#1 to %in1 : port, exec_unit
  datapath %out1 to %ring#2 : exec_unit, port
  datapath %ring#3 to %in0 : port, exec_unit
}"""
)


@cache
def device(text):
    return parse_machine(as_machine_file(text, "device.mlir"), "device.mlir")
