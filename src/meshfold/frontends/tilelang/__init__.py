"""TileLang, whose functions are TVM's TIR.

`intercept` takes over its calls, and `launch` binds their arguments. `program` is the state of one program as its TIR
is interpreted, by `statements`, `expressions` and, for copies, products and reductions of whole regions, `regions`.
All use the steps of `lanes`.
"""
