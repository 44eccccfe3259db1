// Softmax of each row of a matrix. Four programs take the first `rows` rows in turn.

#matrix = affine_set<(d0, d1) : (d0 >= 0, 127 - d0 >= 0, d1 >= 0, 255 - d1 >= 0)>
#row = affine_set<(d0, d1) : (d0 == 0, d1 >= 0, 255 - d1 >= 0)>
#rows_first = affine_map<(d0, d1) -> (d0, d1)>

func.func @softmax(%x: index, %y: index, %rows: index) attributes {grid = [4]} {
  %c0 = arith.constant 0 : index
  %programs = arith.constant 4 : index
  %lowest = arith.constant dense<0xFF800000> : tensor<1xf32>
  %zero = arith.constant dense<0.0> : tensor<1xf32>
  %shape = tensor.empty() : tensor<1x256xf32>
  %program = ktdp.get_compute_tile_id : index

  %x_view = ktdp.construct_memory_view %x, sizes: [128, 256], strides: [256, 1]
      {coordinate_set = #matrix, memory_space = #ktdp.memory_space<global>} : memref<128x256xf16>
  %y_view = ktdp.construct_memory_view %y, sizes: [128, 256], strides: [256, 1]
      {coordinate_set = #matrix, memory_space = #ktdp.memory_space<global>} : memref<128x256xf16>

  scf.for %row = %program to %rows step %programs {
    %x_tile = ktdp.construct_access_tile %x_view[%row, %c0] {access_tile_set = #row, access_tile_order = #rows_first}
        : memref<128x256xf16> -> !ktdp.access_tile<1x256xindex>
    %narrow = ktdp.load %x_tile : !ktdp.access_tile<1x256xindex> -> tensor<1x256xf16>
    %scores = arith.extf %narrow : tensor<1x256xf16> to tensor<1x256xf32>

    %top = linalg.reduce { arith.maximumf } ins(%scores : tensor<1x256xf32>) outs(%lowest : tensor<1xf32>) dimensions = [1]
    %tops = linalg.broadcast ins(%top : tensor<1xf32>) outs(%shape : tensor<1x256xf32>) dimensions = [1]
    %below = arith.subf %scores, %tops : tensor<1x256xf32>
    %weights = math.exp %below : tensor<1x256xf32>
    %total = linalg.reduce { arith.addf } ins(%weights : tensor<1x256xf32>) outs(%zero : tensor<1xf32>) dimensions = [1]
    %totals = linalg.broadcast ins(%total : tensor<1xf32>) outs(%shape : tensor<1x256xf32>) dimensions = [1]
    %shares = arith.divf %weights, %totals : tensor<1x256xf32>

    %result = arith.truncf %shares : tensor<1x256xf32> to tensor<1x256xf16>
    %y_tile = ktdp.construct_access_tile %y_view[%row, %c0] {access_tile_set = #row, access_tile_order = #rows_first}
        : memref<128x256xf16> -> !ktdp.access_tile<1x256xindex>
    ktdp.store %result, %y_tile : tensor<1x256xf16>, !ktdp.access_tile<1x256xindex>
  }
  return
}
