flow.program "matmul" <""> {
  flow.buffer <"name=a, layout=[m, k], dtype=bf16, queue=True, level=tile, shape=[24, 8], slots=2, address=0"> loc(unknown)
  flow.buffer <"name=b, layout=[k, n], dtype=bf16, queue=True, level=tile, shape=[8, 16], slots=2, address=768"> loc(unknown)
  flow.buffer <"name=t, layout=[m, n], dtype=f32, level=tile, shape=[24, 16], address=1280"> loc(unknown)
  flow.buffer <"name=c, layout=[m, n], dtype=bf16, queue=True, level=tile, shape=[24, 16], address=2816"> loc(unknown)
  flow.tensor <"name=a, shape=[96, 64], dtype=bf16, level=npu, page=[8, 8], pitch=8"> loc(unknown)
  flow.tensor <"name=b, shape=[64, 80], dtype=bf16, level=npu, page=[8, 8], pitch=10"> loc(unknown)
  flow.tensor <"name=c, shape=[96, 80], dtype=bf16, level=npu, page=[8, 8], pitch=10"> loc(unknown)
  flow.buffer <"name='c.column', layout=[m, n], dtype=bf16, queue=True, level=column, shape=[24, 40], address=0"> loc(unknown)
  flow.buffer <"name='a.column', layout=[m, k], dtype=bf16, queue=True, level=column, shape=[24, 32], slots=3, address=1920"> loc(unknown)
  flow.semaphore <"name='a.column_ready', level=column"> loc(unknown)
  flow.semaphore <"name='a.column_valid', level=column"> loc(unknown)
  flow.buffer <"name='b.column', layout=[k, n], dtype=bf16, queue=True, level=column, shape=[32, 40], slots=3, address=6528"> loc(unknown)
  flow.semaphore <"name='b.column_ready', level=column"> loc(unknown)
  flow.semaphore <"name='b.column_valid', level=column"> loc(unknown)
  flow.semaphore <"name=a_ready, level=tile"> loc(unknown)
  flow.semaphore <"name=a_valid, level=tile"> loc(unknown)
  flow.engine <"level=column, name=reader, active=1"> {
    flow.for "k.column" below <"2"> {
      flow.reserve "a.column" <"1"> loc(unknown)
      flow.reserve "b.column" <"1"> loc(unknown)
      flow.if <"((((column.x % 4) + k.column) % 2) == (column.x // 4)) == 0"> {
        flow.signal "a.column_ready" of <"level=column, x=(((column.x // 4) + 1) % 2) * 4 + (column.x % 4), y=0"> loc(unknown)
      } loc(unknown)
      flow.if <"((column.x % 4) == (column.x // 4) + k.column) == 0"> {
        flow.signal "b.column_ready" of <"level=column, x=(column.x // 4) * 5 + k.column, y=0"> loc(unknown)
      } loc(unknown)
      flow.if <"((((column.x % 4) + k.column) % 2) == (column.x // 4)) and (k.column == 0)"> {
        flow.read <"buffer='a.column', end=back"> <"tensor=a, index=[m, k]"> over <"[(k, k.column * 32, 32), (m, (column.x % 4) * 24, 24)]"> loc("meshfold/library/matmul.py":52:1)
      } loc(unknown)
      flow.if <"((column.x % 4) == (column.x // 4) + k.column) and (k.column == 0)"> {
        flow.read <"buffer='b.column', end=back"> <"tensor=b, index=[k, n]"> over <"[(k, k.column * 32, 32), (n, (column.x // 4) * 40, 40)]"> loc("meshfold/library/matmul.py":53:1)
      } loc(unknown)
      flow.if <"(((column.x % 4) + k.column) % 2) == (column.x // 4)"> {
        flow.await "reads" loc(unknown)
      } loc(unknown)
      flow.if <"(column.x % 4) == (column.x // 4) + k.column"> {
        flow.await "reads" loc(unknown)
      } loc(unknown)
      flow.if <"((((column.x % 4) + k.column + 1) % 2) == (column.x // 4)) and (k.column < 1)"> {
        flow.reserve "a.column" <"2"> loc(unknown)
        flow.read <"buffer='a.column', end=back, offset=1"> <"tensor=a, index=[m, k]"> over <"[(k, k.column * 32 + 32, 32), (m, (column.x % 4) * 24, 24)]"> loc("meshfold/library/matmul.py":52:1)
      } loc(unknown)
      flow.if <"((column.x % 4) == (column.x // 4) + k.column + 1) and (k.column < 1)"> {
        flow.reserve "b.column" <"2"> loc(unknown)
        flow.read <"buffer='b.column', end=back, offset=1"> <"tensor=b, index=[k, n]"> over <"[(k, k.column * 32 + 32, 32), (n, (column.x // 4) * 40, 40)]"> loc("meshfold/library/matmul.py":53:1)
      } loc(unknown)
      flow.if <"((((column.x % 4) + k.column) % 2) == (column.x // 4)) == 0"> {
        flow.acquire "a.column_valid" <"1"> from <"level=column, x=(((column.x // 4) + 1) % 2) * 4 + (column.x % 4), y=0"> loc(unknown)
      } loc(unknown)
      flow.if <"((((((column.x % 4) + k.column) % 2) + 1) % 2) == (column.x // 4)) == 0"> {
        flow.acquire "a.column_ready" <"1"> from <"level=column, x=(((column.x // 4) + 1) % 2) * 4 + (column.x % 4), y=0"> loc(unknown)
        flow.send <"buffer='a.column', end=back"> to <"buffer='a.column', end=back"> with <"level=column, x=(((column.x // 4) + 1) % 2) * 4 + (column.x % 4), y=0"> loc(unknown)
        flow.await "sends" loc(unknown)
        flow.signal "a.column_valid" of <"level=column, x=(((column.x // 4) + 1) % 2) * 4 + (column.x % 4), y=0"> loc(unknown)
      } loc(unknown)
      flow.if <"(column.x % 4) == (column.x // 4) + k.column"> {
        flow.acquire "b.column_ready" <"3"> from <"level=column, x=(column.x // 4) * 4, y=0, columns=4"> loc(unknown)
        flow.send <"buffer='b.column', end=back"> to <"buffer='b.column', end=back"> with <"level=column, x=(column.x // 4) * 4, y=0, columns=4"> loc(unknown)
        flow.await "sends" loc(unknown)
        flow.signal "b.column_valid" of <"level=column, x=(column.x // 4) * 4, y=0, columns=4"> loc(unknown)
      } loc(unknown)
      flow.if <"((column.x % 4) == (column.x // 4) + k.column) == 0"> {
        flow.acquire "b.column_valid" <"1"> from <"level=column, x=(column.x // 4) * 5 + k.column, y=0"> loc(unknown)
      } loc(unknown)
      flow.push "a.column" <"1"> loc(unknown)
      flow.push "b.column" <"1"> loc(unknown)
    } loc("meshfold/library/matmul.py":51:1)
  } loc(unknown)
  flow.engine <"level=column, name=writer, active=1"> {
    flow.wait "c.column" <"1"> loc(unknown)
    flow.write <"buffer='c.column', end=front"> <"tensor=c, index=[m, n]"> over <"[(m, (column.x % 4) * 24, 24), (n, (column.x // 4) * 40, 40)]"> loc("meshfold/library/matmul.py":57:1)
    flow.await "writes" loc(unknown)
    flow.pop "c.column" <"1"> loc(unknown)
  } loc(unknown)
  flow.engine <"level=tile, name=reader, active=tile.y < 3"> {
    flow.for "k.column" below <"2"> {
      flow.wait "a.column" <"1"> loc(unknown)
      flow.wait "b.column" <"1"> loc(unknown)
      flow.for "k.tile" below <"4"> {
        flow.reserve "a" <"1"> loc(unknown)
        flow.reserve "b" <"1"> loc(unknown)
        flow.if <"(tile.y == 0) == 0"> {
          flow.signal "a_ready" of <"level=tile, x=0, y=0"> loc(unknown)
        } loc(unknown)
        flow.if <"tile.y == 0"> {
          flow.copy_in <"buffer=a, end=back"> <"buffer='a.column', end=front"> over <"[(k, k.tile * 8, 8), (m, 0, 24)]"> loc("meshfold/library/matmul.py":52:1)
        } loc(unknown)
        flow.copy_in <"buffer=b, end=back"> <"buffer='b.column', end=front"> over <"[(k, k.tile * 8, 8), (n, tile.y * 16, min(16, 40 - tile.y * 16))]"> loc("meshfold/library/matmul.py":53:1)
        flow.if <"tile.y == 0"> {
          flow.await "reads" loc(unknown)
        } loc(unknown)
        flow.await "reads" loc(unknown)
        flow.if <"tile.y == 0"> {
          flow.acquire "a_ready" <"2"> from <"level=tile, x=0, y=0, rows=3"> loc(unknown)
          flow.send <"buffer=a, end=back"> to <"buffer=a, end=back"> with <"level=tile, x=0, y=0, rows=3"> loc(unknown)
          flow.await "sends" loc(unknown)
          flow.signal "a_valid" of <"level=tile, x=0, y=0, rows=3"> loc(unknown)
        } loc(unknown)
        flow.if <"(tile.y == 0) == 0"> {
          flow.acquire "a_valid" <"1"> from <"level=tile, x=0, y=0"> loc(unknown)
        } loc(unknown)
        flow.push "a" <"1"> loc(unknown)
        flow.push "b" <"1"> loc(unknown)
      } loc(unknown)
      flow.pop "a.column" <"1"> loc(unknown)
      flow.pop "b.column" <"1"> loc(unknown)
    } loc("meshfold/library/matmul.py":51:1)
  } loc(unknown)
  flow.engine <"level=tile, name=writer, active=tile.y < 3"> {
    flow.reserve "c.column" <"1"> loc(unknown)
    flow.wait "c" <"1"> loc(unknown)
    flow.copy_out <"buffer=c, end=front"> <"buffer='c.column', end=back"> over <"[(m, 0, 24), (n, tile.y * 16, min(16, 40 - tile.y * 16))]"> loc("meshfold/library/matmul.py":57:1)
    flow.await "writes" loc(unknown)
    flow.pop "c" <"1"> loc(unknown)
    flow.push "c.column" <"1"> loc(unknown)
  } loc(unknown)
  flow.engine <"level=tile, name=compute, active=tile.y < 3"> {
    flow.for "k.column" below <"2"> {
      flow.for "k.tile" below <"4"> {
        flow.wait "a" <"1"> loc(unknown)
        flow.wait "b" <"1"> loc(unknown)
        flow.compute over <"[(k, k.column * 32 + k.tile * 8, 8), (m, (column.x % 4) * 24, 24), (n, (column.x // 4) * 40 + tile.y * 16, min(16, 40 - tile.y * 16))]"> by <"[2, 2]"> {
          %0 = flow.unpack <"buffer=a, end=front"> : !tile.block<"([k, m], bf16)"> loc(unknown)
          %1 = flow.unpack <"buffer=b, end=front"> : !tile.block<"([k, n], bf16)"> loc(unknown)
          %2 = tile.dot %0, %1 over <"[k]"> : (!tile.block<"([k, m], bf16)">, !tile.block<"([k, n], bf16)">) -> !tile.block<"([m, n], f32)"> loc("meshfold/library/matmul.py":54:1)
          flow.pack %2 to <"buffer=t"> adding <"0 < k.column + k.tile"> : !tile.block<"([m, n], f32)"> loc(unknown)
        } loc("meshfold/library/matmul.py":54:1)
        flow.pop "a" <"1"> loc(unknown)
        flow.pop "b" <"1"> loc(unknown)
      } loc(unknown)
    } loc("meshfold/library/matmul.py":51:1)
    flow.reserve "c" <"1"> loc(unknown)
    flow.compute over <"[(m, (column.x % 4) * 24, 24), (n, (column.x // 4) * 40 + tile.y * 16, min(16, 40 - tile.y * 16))]"> by <"[2, 2]"> {
      %3 = flow.unpack <"buffer=t"> : !tile.block<"([m, n], f32)"> loc(unknown)
      flow.pack %3 to <"buffer=c, end=back"> adding <"0"> : !tile.block<"([m, n], f32)"> loc(unknown)
    } loc("meshfold/library/matmul.py":57:1)
    flow.push "c" <"1"> loc(unknown)
  } loc(unknown)
} loc("meshfold/library/matmul.py":20:1)
