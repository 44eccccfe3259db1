tile.kernel "softmax" <"tensors=[(x, [40, 200], f16), (y, [40, 200], f16)], axes=[(m, 40, 0), (n, 200, 0)], grid=[m]"> {
  %0 = tile.constant <"-1e+38"> : !tile.block<"([m], f32)"> loc("meshfold/library/rows.py":15:1)
  %1 = tile.constant <"0"> : !tile.block<"([m], f32)"> loc("meshfold/library/rows.py":15:1)
  %top, %total = tile.for "n" until <"200">(%0, %1) {
  ^bb0(%2: !tile.block<"([m], f32)"> loc(unknown), %3: !tile.block<"([m], f32)"> loc(unknown)):
    %4 = tile.load <"tensor=x, index=[m, n]"> : !tile.block<"([m, n], f16)"> loc("meshfold/library/rows.py":17:1)
    %5 = tile.reduce "max" %4 over <"[n]"> : !tile.block<"([m, n], f16)"> -> !tile.block<"([m], f32)"> loc("meshfold/library/rows.py":17:1)
    %6 = tile.map "max"(%2, %5) : !tile.block<"([m], f32)">, !tile.block<"([m], f32)"> -> !tile.block<"([m], f32)"> loc("meshfold/library/rows.py":17:1)
    %7 = tile.map "sub"(%2, %6) : !tile.block<"([m], f32)">, !tile.block<"([m], f32)"> -> !tile.block<"([m], f32)"> loc("meshfold/library/rows.py":18:1)
    %8 = tile.map "exp"(%7) : !tile.block<"([m], f32)"> -> !tile.block<"([m], f32)"> loc("meshfold/library/rows.py":18:1)
    %9 = tile.map "mul"(%3, %8) : !tile.block<"([m], f32)">, !tile.block<"([m], f32)"> -> !tile.block<"([m], f32)"> loc("meshfold/library/rows.py":18:1)
    %10 = tile.map "sub"(%4, %6) : !tile.block<"([m, n], f16)">, !tile.block<"([m], f32)"> -> !tile.block<"([m, n], f32)"> loc("meshfold/library/rows.py":18:1)
    %11 = tile.map "exp"(%10) : !tile.block<"([m, n], f32)"> -> !tile.block<"([m, n], f32)"> loc("meshfold/library/rows.py":18:1)
    %12 = tile.reduce "add" %11 over <"[n]"> : !tile.block<"([m, n], f32)"> -> !tile.block<"([m], f32)"> loc("meshfold/library/rows.py":18:1)
    %13 = tile.map "add"(%9, %12) : !tile.block<"([m], f32)">, !tile.block<"([m], f32)"> -> !tile.block<"([m], f32)"> loc("meshfold/library/rows.py":18:1)
    tile.yield %6, %13 : !tile.block<"([m], f32)">, !tile.block<"([m], f32)"> loc("meshfold/library/rows.py":16:1)
  } combine {
  } : (!tile.block<"([m], f32)">, !tile.block<"([m], f32)">) -> (!tile.block<"([m], f32)">, !tile.block<"([m], f32)">) loc("meshfold/library/rows.py":16:1)
  %14 = tile.constant <"1"> : !tile.block<"([], i32)"> loc("meshfold/library/rows.py":20:1)
  %15 = tile.map "div"(%14, %total) : !tile.block<"([], i32)">, !tile.block<"([m], f32)"> -> !tile.block<"([m], f32)"> loc("meshfold/library/rows.py":20:1)
  tile.for "n" until <"200">() {
    %16 = tile.load <"tensor=x, index=[m, n]"> : !tile.block<"([m, n], f16)"> loc("meshfold/library/rows.py":22:1)
    %17 = tile.map "sub"(%16, %top) : !tile.block<"([m, n], f16)">, !tile.block<"([m], f32)"> -> !tile.block<"([m, n], f32)"> loc("meshfold/library/rows.py":22:1)
    %18 = tile.map "exp"(%17) : !tile.block<"([m, n], f32)"> -> !tile.block<"([m, n], f32)"> loc("meshfold/library/rows.py":22:1)
    %19 = tile.map "mul"(%18, %15) : !tile.block<"([m, n], f32)">, !tile.block<"([m], f32)"> -> !tile.block<"([m, n], f32)"> loc("meshfold/library/rows.py":22:1)
    tile.store %19 to <"tensor=y, index=[m, n]"> : !tile.block<"([m, n], f32)"> loc("meshfold/library/rows.py":22:1)
    tile.yield loc("meshfold/library/rows.py":21:1)
  } combine {
  } : () -> () loc("meshfold/library/rows.py":21:1)
} loc("meshfold/library/rows.py":8:1)
