tile.kernel "matmul" <"tensors=[(a, [96, 64], bf16), (b, [64, 80], bf16), (c, [96, 80], bf16)], axes=[(m, 96, 0), (n, 80, 0), (k, 64, 0)], grid=[m, n]"> {
  %0 = tile.constant <"0"> : !tile.block<"([m, n], f32)"> loc("meshfold/library/matmul.py":50:1)
  %total = tile.for "k" until <"64">(%0) {
  ^bb0(%1: !tile.block<"([m, n], f32)"> loc(unknown)):
    %2 = tile.load <"tensor=a, index=[m, k]"> : !tile.block<"([k, m], bf16)"> loc("meshfold/library/matmul.py":52:1)
    %3 = tile.load <"tensor=b, index=[k, n]"> : !tile.block<"([k, n], bf16)"> loc("meshfold/library/matmul.py":53:1)
    %4 = tile.dot %2, %3 over <"[k]"> plus %1 : (!tile.block<"([k, m], bf16)">, !tile.block<"([k, n], bf16)">, !tile.block<"([m, n], f32)">) -> !tile.block<"([m, n], f32)"> loc("meshfold/library/matmul.py":54:1)
    tile.yield %4 : !tile.block<"([m, n], f32)"> loc("meshfold/library/matmul.py":51:1)
  } combine {
  ^bb0(%5: !tile.block<"([m, n], f32)"> loc(unknown), %6: !tile.block<"([m, n], f32)"> loc(unknown)):
    %7 = tile.map "add"(%5, %6) : !tile.block<"([m, n], f32)">, !tile.block<"([m, n], f32)"> -> !tile.block<"([m, n], f32)"> loc("meshfold/library/matmul.py":51:1)
    tile.yield %7 : !tile.block<"([m, n], f32)"> loc(unknown)
  } : (!tile.block<"([m, n], f32)">) -> !tile.block<"([m, n], f32)"> loc("meshfold/library/matmul.py":51:1)
  tile.store %total to <"tensor=c, index=[m, n]"> : !tile.block<"([m, n], f32)"> loc("meshfold/library/matmul.py":57:1)
} loc("meshfold/library/matmul.py":20:1)
