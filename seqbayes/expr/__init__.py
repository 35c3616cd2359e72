"""The expression language: text becomes a tree of our own, which is evaluated on arrays and read for its shape."""

from seqbayes.expr.affine import Affine, as_affine
from seqbayes.expr.blame import culprit, explain_nan, gaps
from seqbayes.expr.choices import as_one_table
from seqbayes.expr.evaluation import (
    FUNCTIONS,
    ROUNDING,
    check_functions,
    evaluate,
    evaluate_numbers,
    evaluate_probability,
)
from seqbayes.expr.labels import (
    Label,
    Labels,
    Scope,
    Value,
    as_labels,
    as_numbers,
    label_key,
    label_text,
    pack,
    pick,
    spread,
)
from seqbayes.expr.parser import Parameter, as_expr, check_name, check_size, parse
from seqbayes.expr.probabilities import never_rounds
from seqbayes.expr.tree import Call, Constant, Expr, Name, call, substitute, table_entries

__all__ = [
    "FUNCTIONS",
    "ROUNDING",
    "Affine",
    "Call",
    "Constant",
    "Expr",
    "Label",
    "Labels",
    "Name",
    "Parameter",
    "Scope",
    "Value",
    "as_affine",
    "as_expr",
    "as_labels",
    "as_numbers",
    "as_one_table",
    "call",
    "check_functions",
    "check_name",
    "check_size",
    "culprit",
    "evaluate",
    "evaluate_numbers",
    "evaluate_probability",
    "explain_nan",
    "gaps",
    "label_key",
    "label_text",
    "never_rounds",
    "pack",
    "parse",
    "pick",
    "spread",
    "substitute",
    "table_entries",
]
