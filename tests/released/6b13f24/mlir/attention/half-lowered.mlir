tile.kernel "attention" <"tensors=[(q, [1, 2, 1, 70, 32], bf16), (k, [1, 2, 70, 32], bf16), (v, [1, 2, 70, 32], bf16), (out, [1, 2, 1, 70, 32], bf16)], axes=[(d, 32, 0), (e, 32, 0), (batch, 1, 0), (head, 2, 0), (group, 1, 0), (m, 70, 0), (n, 70, 0)], grid=[batch, head, group, m]"> {
  %0 = tile.load <"tensor=q, index=[batch, head, group, m, d]"> : !tile.block<"([batch, d, group, head, m], bf16)">
  %1 = tile.constant <"-1e+38"> : !tile.block<"([batch, group, head, m], f32)">
  %2 = tile.constant <"0"> : !tile.block<"([batch, group, head, m], f32)">
  %3 = tile.constant <"0"> : !tile.block<"([batch, e, group, head, m], f32)">
  %mixed, %top, %total = tile.for "n" until <"m + 1">(%3, %1, %2) {
  ^bb0(%4: !tile.block<"([batch, e, group, head, m], f32)">, %5: !tile.block<"([batch, group, head, m], f32)">, %6: !tile.block<"([batch, group, head, m], f32)">):
    %7 = tile.load <"tensor=k, index=[batch, head, n, d]"> : !tile.block<"([batch, d, head, n], bf16)">
    %8 = tile.dot %0, %7 over <"[d]"> : (!tile.block<"([batch, d, group, head, m], bf16)">, !tile.block<"([batch, d, head, n], bf16)">) -> !tile.block<"([batch, group, head, m, n], f32)">
    %9 = tile.constant <"0.1767766952966369"> : !tile.block<"([], f32)">
    %10 = tile.map "mul"(%8, %9) : !tile.block<"([batch, group, head, m, n], f32)">, !tile.block<"([], f32)"> -> !tile.block<"([batch, group, head, m, n], f32)">
    %11 = tile.mask %10 where <"n < m + 1"> else <"-inf"> : !tile.block<"([batch, group, head, m, n], f32)"> -> !tile.block<"([batch, group, head, m, n], f32)">
    %12 = tile.load <"tensor=v, index=[batch, head, n, e]"> : !tile.block<"([batch, e, head, n], bf16)">
    %13 = tile.reduce "max" %11 over <"[n]"> : !tile.block<"([batch, group, head, m, n], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
    %14 = tile.map "max"(%5, %13) : !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
    %15 = tile.map "sub"(%11, %14) : !tile.block<"([batch, group, head, m, n], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m, n], f32)">
    %16 = tile.map "exp"(%15) : !tile.block<"([batch, group, head, m, n], f32)"> -> !tile.block<"([batch, group, head, m, n], f32)">
    %17 = tile.map "sub"(%5, %14) : !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
    %18 = tile.map "exp"(%17) : !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
    %19 = tile.map "copy"(%16) : !tile.block<"([batch, group, head, m, n], f32)"> -> !tile.block<"([batch, group, head, m, n], bf16)">
    %20 = tile.map "mul"(%6, %18) : !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
    %21 = tile.reduce "add" %19 over <"[n]"> : !tile.block<"([batch, group, head, m, n], bf16)"> -> !tile.block<"([batch, group, head, m], f32)">
    %22 = tile.map "add"(%20, %21) : !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
    %23 = tile.map "mul"(%4, %18) : !tile.block<"([batch, e, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, e, group, head, m], f32)">
    %24 = tile.dot %19, %12 over <"[n]"> plus %23 : (!tile.block<"([batch, group, head, m, n], bf16)">, !tile.block<"([batch, e, head, n], bf16)">, !tile.block<"([batch, e, group, head, m], f32)">) -> !tile.block<"([batch, e, group, head, m], f32)">
    tile.yield %24, %14, %22 : !tile.block<"([batch, e, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)">
  } combine {
  ^bb0(%25: !tile.block<"([batch, e, group, head, m], f32)">, %26: !tile.block<"([batch, group, head, m], f32)">, %27: !tile.block<"([batch, group, head, m], f32)">, %28: !tile.block<"([batch, e, group, head, m], f32)">, %29: !tile.block<"([batch, group, head, m], f32)">, %30: !tile.block<"([batch, group, head, m], f32)">):
    %31 = tile.map "max"(%26, %29) : !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
    %32 = tile.map "sub"(%26, %31) : !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
    %33 = tile.map "exp"(%32) : !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
    %34 = tile.map "sub"(%29, %31) : !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
    %35 = tile.map "exp"(%34) : !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
    %36 = tile.map "mul"(%27, %33) : !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
    %37 = tile.map "mul"(%30, %35) : !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
    %38 = tile.map "add"(%36, %37) : !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
    %39 = tile.map "mul"(%25, %33) : !tile.block<"([batch, e, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, e, group, head, m], f32)">
    %40 = tile.map "mul"(%28, %35) : !tile.block<"([batch, e, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, e, group, head, m], f32)">
    %41 = tile.map "add"(%39, %40) : !tile.block<"([batch, e, group, head, m], f32)">, !tile.block<"([batch, e, group, head, m], f32)"> -> !tile.block<"([batch, e, group, head, m], f32)">
    tile.yield %41, %31, %38 : !tile.block<"([batch, e, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)">
  } : (!tile.block<"([batch, e, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)">) -> (!tile.block<"([batch, e, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)">)
  %42 = tile.constant <"1"> : !tile.block<"([], i32)">
  %43 = tile.map "div"(%42, %total) : !tile.block<"([], i32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
  %44 = tile.map "mul"(%mixed, %43) : !tile.block<"([batch, e, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, e, group, head, m], f32)">
  tile.store %44 to <"tensor=out, index=[batch, head, group, m, e]"> : !tile.block<"([batch, e, group, head, m], f32)">
}
flow.program "attention" <"fidelity=HiFi2"> {
  flow.buffer <"name=q, layout=[batch, group, head, m, d], dtype=bf16, queue=True, level=core, shape=[1, 1, 1, 32, 32]">
  flow.buffer <"name=mixed, layout=[batch, group, head, m, e], dtype=f32, level=core, shape=[1, 1, 1, 32, 32]">
  flow.buffer <"name=top, layout=[batch, group, head, m, _], dtype=f32, level=core, shape=[1, 1, 1, 32, 32]">
  flow.buffer <"name=total, layout=[batch, group, head, m, _], dtype=f32, level=core, shape=[1, 1, 1, 32, 32]">
  flow.buffer <"name=k, layout=[batch, head, n, d], dtype=bf16, queue=True, level=core, shape=[1, 1, 32, 32]">
  flow.buffer <"name=t2, layout=[batch, group, head, m, n], dtype=f32, level=core, shape=[1, 1, 1, 32, 32]">
  flow.buffer <"name=v, layout=[batch, head, n, e], dtype=bf16, queue=True, level=core, shape=[1, 1, 32, 32]">
  flow.buffer <"name=t3, layout=[batch, group, head, m, _], dtype=f32, level=core, shape=[1, 1, 1, 32, 32]">
  flow.buffer <"name=t5, layout=[batch, group, head, m, n], dtype=bf16, level=core, shape=[1, 1, 1, 32, 32]">
  flow.buffer <"name=t7, layout=[batch, group, head, m, _], dtype=f32, level=core, shape=[1, 1, 1, 32, 32]">
  flow.buffer <"name=out, layout=[batch, group, head, m, e], dtype=bf16, queue=True, level=core, shape=[1, 1, 1, 32, 32]">
  flow.for "batch.core" below <"1"> {
    flow.for "head.core" below <"1"> {
      flow.for "group.core" below <"1"> {
        flow.for "m.core" below <"1"> {
          flow.compute over <"[(batch, 0, 1), (e, 0, 32), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32))]"> by <"[1, 1]"> {
            %0 = tile.constant <"0"> : !tile.block<"([batch, e, group, head, m], f32)">
            flow.pack %0 to <"buffer=mixed"> adding <"0"> : !tile.block<"([batch, e, group, head, m], f32)">
          }
          flow.compute over <"[(batch, 0, 1), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32))]"> by <"[1, 1]"> {
            %1 = tile.constant <"-1e+38"> : !tile.block<"([batch, group, head, m], f32)">
            flow.pack %1 to <"buffer=top"> adding <"0"> : !tile.block<"([batch, group, head, m], f32)">
          }
          flow.compute over <"[(batch, 0, 1), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32))]"> by <"[1, 1]"> {
            %2 = tile.constant <"0"> : !tile.block<"([batch, group, head, m], f32)">
            flow.pack %2 to <"buffer=total"> adding <"0"> : !tile.block<"([batch, group, head, m], f32)">
          }
          flow.load "q" <"tensor=q, index=[batch, head, group, m, d]">
          flow.for "n.core" below <"(core.x % 3) + 1"> {
            flow.load "k" <"tensor=k, index=[batch, head, n, d]">
            flow.if <"n.core * 32 < (core.x % 3) * 32 + min(32, 70 - (core.x % 3) * 32)"> {
              flow.compute over <"[(batch, 0, 1), (d, 0, 32), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32)), (n, n.core * 32, min(32, 70 - n.core * 32))]"> by <"[1, 1]"> {
                %3 = flow.unpack <"buffer=q, end=front"> : !tile.block<"([batch, d, group, head, m], bf16)">
                %4 = flow.unpack <"buffer=k, end=front"> : !tile.block<"([batch, d, head, n], bf16)">
                %5 = tile.dot %3, %4 over <"[d]"> : (!tile.block<"([batch, d, group, head, m], bf16)">, !tile.block<"([batch, d, head, n], bf16)">) -> !tile.block<"([batch, group, head, m, n], f32)">
                %6 = tile.constant <"0.1767766952966369"> : !tile.block<"([], f32)">
                %7 = tile.map "mul"(%5, %6) : !tile.block<"([batch, group, head, m, n], f32)">, !tile.block<"([], f32)"> -> !tile.block<"([batch, group, head, m, n], f32)">
                flow.pack %7 to <"buffer=t2"> adding <"0"> : !tile.block<"([batch, group, head, m, n], f32)">
              }
            }
            flow.if <"(core.x % 3) * 32 + 1 < min(32, 70 - n.core * 32) + n.core * 32"> {
              flow.if <"n.core * 32 < (core.x % 3) * 32 + min(32, 70 - (core.x % 3) * 32)"> {
                flow.mask <"buffer=t2"> where <"n < m + 1"> else <"-inf"> over <"[(batch, 0, 1), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32)), (n, n.core * 32, min(32, 70 - n.core * 32))]">
              }
            }
            flow.if <"n.core * 32 < (core.x % 3) * 32 + min(32, 70 - (core.x % 3) * 32)"> {
              flow.pad <"buffer=t2"> along "n" with <"-inf"> over <"[(batch, 0, 1), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32)), (n, n.core * 32, min(32, 70 - n.core * 32))]">
            }
            flow.if <"n.core * 32 < (core.x % 3) * 32 + min(32, 70 - (core.x % 3) * 32)"> {
              flow.compute over <"[(batch, 0, 1), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32)), (n, n.core * 32, min(32, 70 - n.core * 32))]"> by <"[1, 1]"> {
                %8 = flow.unpack <"buffer=top"> : !tile.block<"([batch, group, head, m], f32)">
                %9 = flow.unpack <"buffer=t2"> : !tile.block<"([batch, group, head, m, n], f32)">
                %10 = tile.reduce "max" %9 over <"[n]"> : !tile.block<"([batch, group, head, m, n], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
                %11 = tile.map "max"(%8, %10) : !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
                flow.pack %11 to <"buffer=t3"> adding <"0"> : !tile.block<"([batch, group, head, m], f32)">
              }
            }
            flow.if <"n.core * 32 < (core.x % 3) * 32 + min(32, 70 - (core.x % 3) * 32)"> {
              flow.compute over <"[(batch, 0, 1), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32))]"> by <"[1, 1]"> {
                %12 = flow.unpack <"buffer=top"> : !tile.block<"([batch, group, head, m], f32)">
                %13 = flow.unpack <"buffer=t3"> : !tile.block<"([batch, group, head, m], f32)">
                %14 = tile.map "sub"(%12, %13) : !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
                %15 = tile.map "exp"(%14) : !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
                flow.pack %15 to <"buffer=top"> adding <"0"> : !tile.block<"([batch, group, head, m], f32)">
              }
            }
            flow.if <"n.core * 32 < (core.x % 3) * 32 + min(32, 70 - (core.x % 3) * 32)"> {
              flow.compute over <"[(batch, 0, 1), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32)), (n, n.core * 32, min(32, 70 - n.core * 32))]"> by <"[1, 1]"> {
                %16 = flow.unpack <"buffer=t2"> : !tile.block<"([batch, group, head, m, n], f32)">
                %17 = flow.unpack <"buffer=t3"> : !tile.block<"([batch, group, head, m], f32)">
                %18 = tile.map "sub"(%16, %17) : !tile.block<"([batch, group, head, m, n], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m, n], f32)">
                %19 = tile.map "exp"(%18) : !tile.block<"([batch, group, head, m, n], f32)"> -> !tile.block<"([batch, group, head, m, n], f32)">
                %20 = tile.map "copy"(%19) : !tile.block<"([batch, group, head, m, n], f32)"> -> !tile.block<"([batch, group, head, m, n], bf16)">
                flow.pack %20 to <"buffer=t5"> adding <"0"> : !tile.block<"([batch, group, head, m, n], bf16)">
              }
            }
            flow.if <"n.core * 32 < (core.x % 3) * 32 + min(32, 70 - (core.x % 3) * 32)"> {
              flow.compute over <"[(batch, 0, 1), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32))]"> by <"[1, 1]"> {
                %21 = flow.unpack <"buffer=total"> : !tile.block<"([batch, group, head, m], f32)">
                %22 = flow.unpack <"buffer=top"> : !tile.block<"([batch, group, head, m], f32)">
                %23 = tile.map "mul"(%21, %22) : !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
                flow.pack %23 to <"buffer=total"> adding <"0"> : !tile.block<"([batch, group, head, m], f32)">
              }
            }
            flow.if <"n.core * 32 < (core.x % 3) * 32 + min(32, 70 - (core.x % 3) * 32)"> {
              flow.pad <"buffer=t5"> along "n" with <"0.0"> over <"[(batch, 0, 1), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32)), (n, n.core * 32, min(32, 70 - n.core * 32))]">
            }
            flow.if <"n.core * 32 < (core.x % 3) * 32 + min(32, 70 - (core.x % 3) * 32)"> {
              flow.compute over <"[(batch, 0, 1), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32)), (n, n.core * 32, min(32, 70 - n.core * 32))]"> by <"[1, 1]"> {
                %24 = flow.unpack <"buffer=t5"> : !tile.block<"([batch, group, head, m, n], bf16)">
                %25 = tile.reduce "add" %24 over <"[n]"> : !tile.block<"([batch, group, head, m, n], bf16)"> -> !tile.block<"([batch, group, head, m], f32)">
                flow.pack %25 to <"buffer=t7"> adding <"0"> : !tile.block<"([batch, group, head, m], f32)">
              }
            }
            flow.if <"n.core * 32 < (core.x % 3) * 32 + min(32, 70 - (core.x % 3) * 32)"> {
              flow.compute over <"[(batch, 0, 1), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32))]"> by <"[1, 1]"> {
                %26 = flow.unpack <"buffer=total"> : !tile.block<"([batch, group, head, m], f32)">
                %27 = flow.unpack <"buffer=t7"> : !tile.block<"([batch, group, head, m], f32)">
                %28 = tile.map "add"(%26, %27) : !tile.block<"([batch, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
                flow.pack %28 to <"buffer=total"> adding <"0"> : !tile.block<"([batch, group, head, m], f32)">
              }
            }
            flow.if <"n.core * 32 < (core.x % 3) * 32 + min(32, 70 - (core.x % 3) * 32)"> {
              flow.compute over <"[(batch, 0, 1), (e, 0, 32), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32))]"> by <"[1, 1]"> {
                %29 = flow.unpack <"buffer=mixed"> : !tile.block<"([batch, e, group, head, m], f32)">
                %30 = flow.unpack <"buffer=top"> : !tile.block<"([batch, group, head, m], f32)">
                %31 = tile.map "mul"(%29, %30) : !tile.block<"([batch, e, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, e, group, head, m], f32)">
                flow.pack %31 to <"buffer=mixed"> adding <"0"> : !tile.block<"([batch, e, group, head, m], f32)">
              }
            }
            flow.load "v" <"tensor=v, index=[batch, head, n, e]">
            flow.if <"n.core * 32 < (core.x % 3) * 32 + min(32, 70 - (core.x % 3) * 32)"> {
              flow.pad <"buffer=t5"> along "n" with <"0.0"> over <"[(batch, 0, 1), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32)), (n, n.core * 32, min(32, 70 - n.core * 32))]">
            }
            flow.if <"n.core * 32 < (core.x % 3) * 32 + min(32, 70 - (core.x % 3) * 32)"> {
              flow.pad <"buffer=v, end=front"> along "n" with <"0.0"> over <"[(batch, 0, 1), (e, 0, 32), (head, core.x // 3, 1), (n, n.core * 32, min(32, 70 - n.core * 32))]">
            }
            flow.if <"n.core * 32 < (core.x % 3) * 32 + min(32, 70 - (core.x % 3) * 32)"> {
              flow.compute over <"[(batch, 0, 1), (e, 0, 32), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32)), (n, n.core * 32, min(32, 70 - n.core * 32))]"> by <"[1, 1]"> {
                %32 = flow.unpack <"buffer=t5"> : !tile.block<"([batch, group, head, m, n], bf16)">
                %33 = flow.unpack <"buffer=v, end=front"> : !tile.block<"([batch, e, head, n], bf16)">
                %34 = tile.dot %32, %33 over <"[n]"> : (!tile.block<"([batch, group, head, m, n], bf16)">, !tile.block<"([batch, e, head, n], bf16)">) -> !tile.block<"([batch, e, group, head, m], f32)">
                flow.pack %34 to <"buffer=mixed"> adding <"1"> : !tile.block<"([batch, e, group, head, m], f32)">
              }
            }
            flow.if <"n.core * 32 < (core.x % 3) * 32 + min(32, 70 - (core.x % 3) * 32)"> {
              flow.compute over <"[(batch, 0, 1), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32))]"> by <"[1, 1]"> {
                %35 = flow.unpack <"buffer=t3"> : !tile.block<"([batch, group, head, m], f32)">
                flow.pack %35 to <"buffer=top"> adding <"0"> : !tile.block<"([batch, group, head, m], f32)">
              }
            }
          }
          flow.compute over <"[(batch, 0, 1), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32))]"> by <"[1, 1]"> {
            %36 = tile.constant <"1"> : !tile.block<"([], i32)">
            %37 = flow.unpack <"buffer=total"> : !tile.block<"([batch, group, head, m], f32)">
            %38 = tile.map "div"(%36, %37) : !tile.block<"([], i32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, group, head, m], f32)">
            flow.pack %38 to <"buffer=top"> adding <"0"> : !tile.block<"([batch, group, head, m], f32)">
          }
          flow.reserve "out" <"1">
          flow.compute over <"[(batch, 0, 1), (e, 0, 32), (group, 0, 1), (head, core.x // 3, 1), (m, (core.x % 3) * 32, min(32, 70 - (core.x % 3) * 32))]"> by <"[1, 1]"> {
            %39 = flow.unpack <"buffer=mixed"> : !tile.block<"([batch, e, group, head, m], f32)">
            %40 = flow.unpack <"buffer=top"> : !tile.block<"([batch, group, head, m], f32)">
            %41 = tile.map "mul"(%39, %40) : !tile.block<"([batch, e, group, head, m], f32)">, !tile.block<"([batch, group, head, m], f32)"> -> !tile.block<"([batch, e, group, head, m], f32)">
            flow.pack %41 to <"buffer=out, end=back"> adding <"0"> : !tile.block<"([batch, e, group, head, m], f32)">
          }
          flow.store "out" <"tensor=out, index=[batch, head, group, m, e]">
        }
      }
    }
  }
} {meshfold.after = "distribute", meshfold.plan = "{ \22format\22: 1, \22launches\22: [ { \22kernel\22: \22attention\22, \22levels\22: { \22core\22: { \22blocks\22: { \22batch\22: 1, \22head\22: 1, \22group\22: 1, \22m\22: 32, \22n\22: 32 }, \22order\22: \22batch head group m\22, \22fold\22: \22head:2 m:3\22, \22along\22: \22x\22, \22width\22: 6, \22deal\22: \22snake\22, \22combine\22: \22tree\22, \22swap_from\22: null, \22registers\22: null, \22moves\22: { \22q\22: { \22mover\22: \22reader\22, \22depth\22: 1, \22hold\22: \22\22, \22share\22: \22separate\22, \22fetcher\22: \22first\22, \22ahead\22: false, \22pack\22: \22always\22 }, \22k\22: { \22mover\22: \22reader\22, \22depth\22: 2, \22hold\22: \22\22, \22share\22: \22separate\22, \22fetcher\22: \22first\22, \22ahead\22: false, \22pack\22: \22always\22 }, \22v\22: { \22mover\22: \22reader\22, \22depth\22: 2, \22hold\22: \22\22, \22share\22: \22separate\22, \22fetcher\22: \22first\22, \22ahead\22: false, \22pack\22: \22always\22 }, \22out\22: { \22mover\22: \22writer\22, \22depth\22: 1, \22hold\22: \22\22, \22share\22: \22separate\22, \22fetcher\22: \22first\22, \22ahead\22: false, \22pack\22: \22always\22 } }, \22datapaths\22: 1 } }, \22tensors\22: { \22q\22: { \22memory\22: \22dram\22, \22page\22: \2232x32\22, \22pitch\22: 1 }, \22k\22: { \22memory\22: \22dram\22, \22page\22: \2232x32\22, \22pitch\22: 1 }, \22v\22: { \22memory\22: \22dram\22, \22page\22: \2232x32\22, \22pitch\22: 1 }, \22out\22: { \22memory\22: \22dram\22, \22page\22: \2232x32\22, \22pitch\22: 1 } } } ] }"}
