"""The operations of IBM's Dataflow IR that meshfold emits, as dataflow-scheduler-mlir-dialects defines them."""

from meshfold.backends.dfir.dialects import agen, dataflow, symbol, uniform, vectorchain

DIALECTS = (dataflow.DIALECT, agen.DIALECT, vectorchain.DIALECT, uniform.DIALECT, symbol.DIALECT)
