flow.program "embedding" <""> {
  flow.buffer <"name=table, layout=[m, d], dtype=bf16, queue=True, level=core, shape=[5, 10], address=0"> loc(unknown)
  flow.buffer <"name=y, layout=[m, d], dtype=bf16, queue=True, level=core, shape=[5, 10], address=128"> loc(unknown)
  flow.tensor <"name=ids, shape=[20], dtype=i32, level=chip, page=[1, 128], pitch=1"> loc(unknown)
  flow.tensor <"name=table, shape=[50, 40], dtype=bf16, level=chip, page=[1, 256], pitch=1"> loc(unknown)
  flow.tensor <"name=y, shape=[20, 40], dtype=bf16, level=chip, page=[1, 256], pitch=1"> loc(unknown)
  flow.engine <"level=core, name=reader, active=1"> {
    flow.reserve "table" <"1"> loc(unknown)
    flow.read <"buffer=table, end=back"> <"tensor=table, index=[ids[m], d]"> over <"[(d, core.x * 10, 10), (m, core.y * 5, 5)]"> loc("meshfold/library/tokens.py":43:1)
    flow.await "reads" loc(unknown)
    flow.push "table" <"1"> loc(unknown)
  } loc(unknown)
  flow.engine <"level=core, name=writer, active=1"> {
    flow.wait "y" <"1"> loc(unknown)
    flow.write <"buffer=y, end=front"> <"tensor=y, index=[m, d]"> over <"[(d, core.x * 10, 10), (m, core.y * 5, 5)]"> loc("meshfold/library/tokens.py":43:1)
    flow.await "writes" loc(unknown)
    flow.pop "y" <"1"> loc(unknown)
  } loc(unknown)
  flow.engine <"level=core, name=compute, active=1"> {
    flow.wait "table" <"1"> loc(unknown)
    flow.reserve "y" <"1"> loc(unknown)
    flow.compute over <"[(d, core.x * 10, 10), (m, core.y * 5, 5)]"> by <"[1, 1]"> {
      %0 = flow.unpack <"buffer=table, end=front"> : !tile.block<"([d, m], bf16)"> loc(unknown)
      flow.pack %0 to <"buffer=y, end=back"> adding <"0"> : !tile.block<"([d, m], bf16)"> loc(unknown)
    } loc("meshfold/library/tokens.py":43:1)
    flow.push "y" <"1"> loc(unknown)
    flow.pop "table" <"1"> loc(unknown)
  } loc(unknown)
} loc("meshfold/library/tokens.py":35:1)
