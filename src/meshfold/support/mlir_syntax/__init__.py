"""The part of MLIR's custom syntax that all dialects share: tokens, types, attributes, affine maps and sets.

Each format's reader subclasses `Reader` and adds its operations. Whatever is malformed raises `Error` with file, line
and column. xDSL's lexer does not serve: it takes exponential time over an unclosed string, and its parser reads
hexadecimal floats as integers.
"""

from meshfold.support.mlir_syntax.affine import AffineCall, AffineExpr, AffineMap, AffineSet, evaluate
from meshfold.support.mlir_syntax.attributes import Attribute, Constant, Pair, Parametric, Symbol, Type, Word
from meshfold.support.mlir_syntax.reader import Reader
from meshfold.support.mlir_syntax.tokens import Place, Token

__all__ = [
    "AffineCall",
    "AffineExpr",
    "AffineMap",
    "AffineSet",
    "Attribute",
    "Constant",
    "Pair",
    "Parametric",
    "Place",
    "Reader",
    "Symbol",
    "Token",
    "Type",
    "Word",
    "evaluate",
]
