// A small decoupled-engine machine in IBM's ktdf_arch dialect: two cores, each a scratchpad with a DMA unit for each
// direction, and one SIMD unit that a load unit feeds and a store unit drains.

#dma = {ktdf_arch.bandwidth = 64, ktdf_arch.transfer_granularity = array<i64: 128>}
#fifo = {ktdf_arch.bandwidth = 128, ktdf_arch.features = {ktdf_arch.feature.queue = {depth = 16, ordered}}}
#scratchpad = {kind = "SPAD", size = 262144}
#registers = {kind = "VRF", size = 4096}
#simd = {
  kind = "SIMD",
  ktdf_arch.features = {ktdf_arch.feature.compute, ktdf_arch.feature.simd = {lanes = #ktdf_arch.map<f16 = 64>}}
}

ktdf_arch.device @two_cores {
  %dram = memory {kind = "DRAM", size = 1073741824}

  group @core0 {kind = "core"} share(%dram) {
    %spad = memory #scratchpad
    %vrf = memory #registers
    %fetch = exec_unit {kind = "FETCH"}
    %flush = exec_unit {kind = "FLUSH"}
    %load = exec_unit {kind = "LOAD"}
    %simd = exec_unit #simd
    %store = exec_unit {kind = "STORE"}
    datapath #dma %dram to %fetch : memory, exec_unit
    datapath #dma %fetch to %spad : exec_unit, memory
    datapath #fifo %spad to %load : memory, exec_unit
    datapath #fifo %load to %simd : exec_unit, exec_unit
    datapath #fifo %simd to %store : exec_unit, exec_unit
    datapath #fifo %store to %spad : exec_unit, memory
    datapath #dma %spad to %flush : memory, exec_unit
    datapath #dma %flush to %dram : exec_unit, memory
  }

  group @core1 {kind = "core"} share(%dram) {
    %spad = memory #scratchpad
    %vrf = memory #registers
    %fetch = exec_unit {kind = "FETCH"}
    %flush = exec_unit {kind = "FLUSH"}
    %load = exec_unit {kind = "LOAD"}
    %simd = exec_unit #simd
    %store = exec_unit {kind = "STORE"}
    datapath #dma %dram to %fetch : memory, exec_unit
    datapath #dma %fetch to %spad : exec_unit, memory
    datapath #fifo %spad to %load : memory, exec_unit
    datapath #fifo %load to %simd : exec_unit, exec_unit
    datapath #fifo %simd to %store : exec_unit, exec_unit
    datapath #fifo %store to %spad : exec_unit, memory
    datapath #dma %spad to %flush : memory, exec_unit
    datapath #dma %flush to %dram : exec_unit, memory
  }
}
