flow.program "matmul" <"fidelity=HiFi2"> {
  flow.buffer <"name=a, layout=[m, k], dtype=bf16, queue=True, level=core, shape=[64, 64], slots=3, address=112032"> loc(unknown)
  flow.buffer <"name=b, layout=[k, n], dtype=bf16, queue=True, level=core, shape=[64, 96], slots=3, address=136608"> loc(unknown)
  flow.buffer <"name=t, layout=[m, n], dtype=f32, level=core, shape=[64, 96], address=173472"> loc(unknown)
  flow.buffer <"name=c, layout=[m, n], dtype=bf16, queue=True, level=core, shape=[64, 96], address=198048"> loc(unknown)
  flow.tensor <"name=a, shape=[100, 200], dtype=bf16, level=chip, page=[32, 32], pitch=7"> loc(unknown)
  flow.tensor <"name=b, shape=[200, 130], dtype=bf16, level=chip, page=[32, 32], pitch=5"> loc(unknown)
  flow.tensor <"name=c, shape=[100, 130], dtype=bf16, level=chip, page=[32, 32], pitch=5"> loc(unknown)
  flow.semaphore <"name=a_ready, level=core"> loc(unknown)
  flow.semaphore <"name=a_valid, level=core"> loc(unknown)
  flow.engine <"level=core, name=reader, active=(core.x < 4) and (core.y < 1), network=select(2 < core.x, 1, 0)"> {
    flow.for "k.core" below <"4"> {
      flow.reserve "b" <"1"> loc(unknown)
      flow.if <"k.core == 0"> {
        flow.read <"buffer=b, end=back"> <"tensor=b, index=[k, n]"> over <"[(k, k.core * 64, min(64, 200 - k.core * 64)), (n, (core.x % 2) * 96, min(96, 130 - (core.x % 2) * 96))]"> loc("meshfold/library/matmul.py":53:1)
      } loc(unknown)
      flow.await "reads" loc(unknown)
      flow.if <"k.core < 3"> {
        flow.reserve "b" <"2"> loc(unknown)
        flow.read <"buffer=b, end=back, offset=1"> <"tensor=b, index=[k, n]"> over <"[(k, k.core * 64 + 64, min(64, 136 - k.core * 64)), (n, (core.x % 2) * 96, min(96, 130 - (core.x % 2) * 96))]"> loc("meshfold/library/matmul.py":53:1)
      } loc(unknown)
      flow.push "b" <"1"> loc(unknown)
    } loc("meshfold/library/matmul.py":51:1)
  } loc(unknown)
  flow.engine <"level=core, name=writer, active=(core.x < 4) and (core.y < 1), network=select(2 < core.x, 0, 1)"> {
    flow.for "k.core" below <"4"> {
      flow.reserve "a" <"1"> loc(unknown)
      flow.if <"((core.x % 2) == 1) == 0"> {
        flow.signal "a_ready" of <"level=core, x=(core.x // 2) * 2 + 1, y=0"> loc(unknown)
      } loc(unknown)
      flow.if <"((core.x % 2) == 1) and (k.core == 0)"> {
        flow.read <"buffer=a, end=back"> <"tensor=a, index=[m, k]"> over <"[(k, k.core * 64, min(64, 200 - k.core * 64)), (m, (core.x // 2) * 64, min(64, 100 - (core.x // 2) * 64))]"> loc("meshfold/library/matmul.py":52:1)
      } loc(unknown)
      flow.if <"(core.x % 2) == 1"> {
        flow.await "reads" loc(unknown)
      } loc(unknown)
      flow.if <"((core.x % 2) == 1) and (k.core < 3)"> {
        flow.reserve "a" <"2"> loc(unknown)
        flow.read <"buffer=a, end=back, offset=1"> <"tensor=a, index=[m, k]"> over <"[(k, k.core * 64 + 64, min(64, 136 - k.core * 64)), (m, (core.x // 2) * 64, min(64, 100 - (core.x // 2) * 64))]"> loc("meshfold/library/matmul.py":52:1)
      } loc(unknown)
      flow.if <"(core.x % 2) == 1"> {
        flow.acquire "a_ready" <"1"> from <"level=core, x=(core.x // 2) * 2, y=0, columns=2"> loc(unknown)
        flow.send <"buffer=a, end=back"> to <"buffer=a, end=back"> with <"level=core, x=(core.x // 2) * 2, y=0, columns=2"> loc(unknown)
        flow.await "sends" loc(unknown)
        flow.signal "a_valid" of <"level=core, x=(core.x // 2) * 2, y=0, columns=2"> loc(unknown)
      } loc(unknown)
      flow.if <"((core.x % 2) == 1) == 0"> {
        flow.acquire "a_valid" <"1"> from <"level=core, x=(core.x // 2) * 2 + 1, y=0"> loc(unknown)
      } loc(unknown)
      flow.push "a" <"1"> loc(unknown)
    } loc("meshfold/library/matmul.py":51:1)
    flow.wait "c" <"1"> loc(unknown)
    flow.write <"buffer=c, end=front"> <"tensor=c, index=[m, n]"> over <"[(m, (core.x // 2) * 64, min(64, 100 - (core.x // 2) * 64)), (n, (core.x % 2) * 96, min(96, 130 - (core.x % 2) * 96))]"> loc("meshfold/library/matmul.py":57:1)
    flow.await "writes" loc(unknown)
    flow.pop "c" <"1"> loc(unknown)
  } loc(unknown)
  flow.engine <"level=core, name=compute, active=(core.x < 4) and (core.y < 1)"> {
    flow.for "k.core" below <"4"> {
      flow.wait "a" <"1"> loc(unknown)
      flow.wait "b" <"1"> loc(unknown)
      flow.pad <"buffer=a, end=front"> along "k" with <"0.0"> over <"[(k, k.core * 64, min(64, 200 - k.core * 64)), (m, (core.x // 2) * 64, min(64, 100 - (core.x // 2) * 64))]"> loc("meshfold/library/matmul.py":54:1)
      flow.pad <"buffer=b, end=front"> along "k" with <"0.0"> over <"[(k, k.core * 64, min(64, 200 - k.core * 64)), (n, (core.x % 2) * 96, min(96, 130 - (core.x % 2) * 96))]"> loc("meshfold/library/matmul.py":54:1)
      flow.compute over <"[(k, k.core * 64, min(64, 200 - k.core * 64)), (m, (core.x // 2) * 64, min(64, 100 - (core.x // 2) * 64)), (n, (core.x % 2) * 96, min(96, 130 - (core.x % 2) * 96))]"> by <"[2, 2]"> {
        %0 = flow.unpack <"buffer=a, end=front"> : !tile.block<"([k, m], bf16)"> loc(unknown)
        %1 = flow.unpack <"buffer=b, end=front"> : !tile.block<"([k, n], bf16)"> loc(unknown)
        %2 = tile.dot %0, %1 over <"[k]"> : (!tile.block<"([k, m], bf16)">, !tile.block<"([k, n], bf16)">) -> !tile.block<"([m, n], f32)"> loc("meshfold/library/matmul.py":54:1)
        flow.pack %2 to <"buffer=t"> adding <"0 < k.core"> : !tile.block<"([m, n], f32)"> loc(unknown)
      } loc("meshfold/library/matmul.py":54:1)
      flow.pop "a" <"1"> loc(unknown)
      flow.pop "b" <"1"> loc(unknown)
    } loc("meshfold/library/matmul.py":51:1)
    flow.reserve "c" <"1"> loc(unknown)
    flow.compute over <"[(m, (core.x // 2) * 64, min(64, 100 - (core.x // 2) * 64)), (n, (core.x % 2) * 96, min(96, 130 - (core.x % 2) * 96))]"> by <"[2, 2]"> {
      %3 = flow.unpack <"buffer=t"> : !tile.block<"([m, n], f32)"> loc(unknown)
      flow.pack %3 to <"buffer=c, end=back"> adding <"0"> : !tile.block<"([m, n], f32)"> loc(unknown)
    } loc("meshfold/library/matmul.py":57:1)
    flow.push "c" <"1"> loc(unknown)
  } loc(unknown)
} loc("meshfold/library/matmul.py":20:1)
