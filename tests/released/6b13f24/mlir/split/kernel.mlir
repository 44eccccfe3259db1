tile.kernel "matmul" <"tensors=[(a, [32, 2048], f16), (b, [2048, 32], f16), (c, [32, 32], f16)], axes=[(m, 32, 0), (n, 32, 0), (k, 2048, 0)], grid=[m, n]"> {
  %0 = tile.constant <"0"> : !tile.block<"([m, n], f32)"> loc("meshfold/library/matmul.py":50:1)
  %total = tile.for "k" until <"2048">(%0) {
  ^bb0(%1: !tile.block<"([m, n], f32)"> loc(unknown)):
    %2 = tile.load <"tensor=a, index=[m, k]"> : !tile.block<"([k, m], f16)"> loc("meshfold/library/matmul.py":52:1)
    %3 = tile.load <"tensor=b, index=[k, n]"> : !tile.block<"([k, n], f16)"> loc("meshfold/library/matmul.py":53:1)
    %4 = tile.dot %2, %3 over <"[k]"> plus %1 : (!tile.block<"([k, m], f16)">, !tile.block<"([k, n], f16)">, !tile.block<"([m, n], f32)">) -> !tile.block<"([m, n], f32)"> loc("meshfold/library/matmul.py":54:1)
    tile.yield %4 : !tile.block<"([m, n], f32)"> loc("meshfold/library/matmul.py":51:1)
  } combine {
  ^bb0(%5: !tile.block<"([m, n], f32)"> loc(unknown), %6: !tile.block<"([m, n], f32)"> loc(unknown)):
    %7 = tile.map "add"(%5, %6) : !tile.block<"([m, n], f32)">, !tile.block<"([m, n], f32)"> -> !tile.block<"([m, n], f32)"> loc("meshfold/library/matmul.py":51:1)
    tile.yield %7 : !tile.block<"([m, n], f32)"> loc(unknown)
  } : (!tile.block<"([m, n], f32)">) -> !tile.block<"([m, n], f32)"> loc("meshfold/library/matmul.py":51:1)
  tile.store %total to <"tensor=c, index=[m, n]"> : !tile.block<"([m, n], f32)"> loc("meshfold/library/matmul.py":57:1)
} loc("meshfold/library/matmul.py":20:1)
