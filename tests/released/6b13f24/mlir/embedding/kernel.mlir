tile.kernel "embedding" <"tensors=[(ids, [20], i32), (table, [50, 40], bf16), (y, [20, 40], bf16)], axes=[(m, 20, 0), (d, 40, 0)], grid=[m, d]"> {
  %0 = tile.load <"tensor=table, index=[ids[m], d]"> : !tile.block<"([d, m], bf16)"> loc("meshfold/library/tokens.py":43:1)
  tile.store %0 to <"tensor=y, index=[m, d]"> : !tile.block<"([d, m], bf16)"> loc("meshfold/library/tokens.py":43:1)
} loc("meshfold/library/tokens.py":35:1)
