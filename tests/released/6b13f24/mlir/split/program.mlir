flow.program "matmul" <""> {
  flow.buffer <"name=a, layout=[m, k], dtype=f16, queue=True, level=core, shape=[32, 103], slots=2, address=0"> loc(unknown)
  flow.buffer <"name=b, layout=[k, n], dtype=f16, queue=True, level=core, shape=[103, 32], slots=2, address=13184"> loc(unknown)
  flow.buffer <"name=partial, layout=[m, n], dtype=f32, queue=True, level=core, shape=[32, 32], address=26368"> loc(unknown)
  flow.buffer <"name=received, layout=[m, n], dtype=f32, queue=True, level=core, shape=[32, 32], address=30464"> loc(unknown)
  flow.buffer <"name=c, layout=[m, n], dtype=f16, queue=True, level=core, shape=[32, 32], address=34560"> loc(unknown)
  flow.semaphore <"name=core_merge_room, level=core"> loc(unknown)
  flow.semaphore <"name=core_merge_sent, level=core"> loc(unknown)
  flow.tensor <"name=a, shape=[32, 2048], dtype=f16, level=chip, page=[1, 256], pitch=8"> loc(unknown)
  flow.tensor <"name=b, shape=[2048, 32], dtype=f16, level=chip, page=[1, 256], pitch=1"> loc(unknown)
  flow.tensor <"name=c, shape=[32, 32], dtype=f16, level=chip, page=[1, 256], pitch=1"> loc(unknown)
  flow.engine <"level=core, name=reader, active=(core.x < 1) and (core.y < 4)"> {
    flow.for "k.core" below <"5"> {
      flow.reserve "b" <"1"> loc(unknown)
      flow.read <"buffer=b, end=back"> <"tensor=b, index=[k, n]"> over <"[(k, core.y * 512 + k.core * 103, min(103, 512 - k.core * 103)), (n, 0, 32)]"> loc("meshfold/library/matmul.py":53:1)
      flow.await "reads" loc(unknown)
      flow.push "b" <"1"> loc(unknown)
    } loc("meshfold/library/matmul.py":51:1)
  } loc(unknown)
  flow.engine <"level=core, name=writer, active=(core.x < 1) and (core.y < 4)"> {
    flow.for "k.core" below <"5"> {
      flow.reserve "a" <"1"> loc(unknown)
      flow.read <"buffer=a, end=back"> <"tensor=a, index=[m, k]"> over <"[(k, core.y * 512 + k.core * 103, min(103, 512 - k.core * 103)), (m, 0, 32)]"> loc("meshfold/library/matmul.py":52:1)
      flow.await "reads" loc(unknown)
      flow.push "a" <"1"> loc(unknown)
    } loc("meshfold/library/matmul.py":51:1)
    flow.if <"core.y == 0"> {
      flow.reserve "received" <"1"> loc(unknown)
      flow.acquire "core_merge_sent" <"3"> from <"level=core, x=0, y=0, rows=4"> loc(unknown)
      flow.collect <"buffer=partial, end=front"> to <"buffer=received, end=back"> with <"level=core, x=0, y=0, rows=4"> loc(unknown)
      flow.await "reads" loc(unknown)
      flow.signal "core_merge_room" of <"level=core, x=0, y=0, rows=4"> loc(unknown)
      flow.push "received" <"1"> loc(unknown)
    } loc(unknown)
    flow.if <"0 < core.y"> {
      flow.wait "partial" <"1"> loc(unknown)
      flow.signal "core_merge_sent" of <"level=core, x=0, y=0"> loc(unknown)
      flow.acquire "core_merge_room" <"1"> from <"level=core, x=0, y=0"> loc(unknown)
      flow.pop "partial" <"1"> loc(unknown)
    } loc(unknown)
    flow.wait "c" <"1"> loc(unknown)
    flow.if <"core.y == 0"> {
      flow.write <"buffer=c, end=front"> <"tensor=c, index=[m, n]"> over <"[(m, 0, 32), (n, 0, 32)]"> loc("meshfold/library/matmul.py":57:1)
      flow.await "writes" loc(unknown)
    } loc(unknown)
    flow.pop "c" <"1"> loc(unknown)
  } loc(unknown)
  flow.engine <"level=core, name=compute, active=(core.x < 1) and (core.y < 4)"> {
    flow.reserve "partial" <"1"> loc(unknown)
    flow.for "k.core" below <"5"> {
      flow.wait "a" <"1"> loc(unknown)
      flow.wait "b" <"1"> loc(unknown)
      flow.compute over <"[(k, core.y * 512 + k.core * 103, min(103, 512 - k.core * 103)), (m, 0, 32), (n, 0, 32)]"> by <"[1, 1]"> {
        %0 = flow.unpack <"buffer=a, end=front"> : !tile.block<"([k, m], f16)"> loc(unknown)
        %1 = flow.unpack <"buffer=b, end=front"> : !tile.block<"([k, n], f16)"> loc(unknown)
        %2 = tile.dot %0, %1 over <"[k]"> : (!tile.block<"([k, m], f16)">, !tile.block<"([k, n], f16)">) -> !tile.block<"([m, n], f32)"> loc("meshfold/library/matmul.py":54:1)
        flow.pack %2 to <"buffer=partial, end=back"> adding <"0 < k.core"> : !tile.block<"([m, n], f32)"> loc(unknown)
      } loc("meshfold/library/matmul.py":54:1)
      flow.pop "a" <"1"> loc(unknown)
      flow.pop "b" <"1"> loc(unknown)
    } loc("meshfold/library/matmul.py":51:1)
    flow.if <"core.y == 0"> {
      flow.wait "received" <"1"> loc(unknown)
      flow.compute over <"[(m, 0, 32), (n, 0, 32)]"> by <"[1, 1]"> {
        %3 = flow.unpack <"buffer=partial, end=back"> : !tile.block<"([m, n], f32)"> loc(unknown)
        %4 = flow.unpack <"buffer=received, end=front"> : !tile.block<"([m, n], f32)"> loc(unknown)
        %5 = tile.map "add"(%3, %4) : !tile.block<"([m, n], f32)">, !tile.block<"([m, n], f32)"> -> !tile.block<"([m, n], f32)"> loc("meshfold/library/matmul.py":51:1)
        flow.pack %5 to <"buffer=partial, end=back"> adding <"0"> : !tile.block<"([m, n], f32)"> loc(unknown)
      } loc("meshfold/library/matmul.py":51:1)
      flow.pop "received" <"1"> loc(unknown)
    } loc(unknown)
    flow.if <"0 < core.y"> {
      flow.push "partial" <"1"> loc(unknown)
    } loc(unknown)
    flow.reserve "c" <"1"> loc(unknown)
    flow.if <"core.y == 0"> {
      flow.compute over <"[(m, 0, 32), (n, 0, 32)]"> by <"[1, 1]"> {
        %6 = flow.unpack <"buffer=partial, end=back"> : !tile.block<"([m, n], f32)"> loc(unknown)
        flow.pack %6 to <"buffer=c, end=back"> adding <"0"> : !tile.block<"([m, n], f32)"> loc(unknown)
      } loc("meshfold/library/matmul.py":57:1)
    } loc(unknown)
    flow.push "c" <"1"> loc(unknown)
  } loc(unknown)
} loc("meshfold/library/matmul.py":20:1)
