"""Reads data literals from Python source by walking its syntax tree, without running any code."""

import ast
import math
import re
import warnings
from typing import Any

from hvdarts.models.errors import ModelError

MAX_DEPTH, MAX_VALUES, MAX_F_STRING_FIELDS = 20, 100_000, 5000
_CHARACTERS_PER_VALUE = 100  # A long string counts as several values, each time that it is used.
GENOTYPE_FIELDS = ("normal", "normal_concat", "reduce", "reduce_concat")
# Calls that are read as their argument.
# NumPy 2 prints its integers as np.int64(1), and torch its numbers as tensor(0.3).
_CONVERSIONS = ("list", "tuple", "array", "tensor", "int32", "int64", "float32", "float64", "str_")
_JSON_CONSTANTS = {
    "true": True,
    "false": False,
    "null": None,
    "NaN": math.nan,
    "Infinity": math.inf,
}


def parse(text: str, mode: str) -> Any:
    """Return the syntax tree of `text`, or raise a ModelError if it is not valid Python."""
    # Python 3.11 reads an f-string again from its start for each of its fields.
    if text.count("{") > MAX_F_STRING_FIELDS and re.search(r"""(?i)\br?fr?["']""", text):
        raise ModelError(
            f"it has f-strings, and is over the limit of {MAX_F_STRING_FIELDS:,} braces for such a "
            "file. Give only the genotype."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, mode=mode)
    except SyntaxError as error:
        raise ModelError(f"line {error.lineno or 1} cannot be read: {error.msg}.") from None
    except (ValueError, RecursionError, MemoryError):
        raise ModelError("it is not text, or is nested too deeply.") from None


def is_genotype_call(node: ast.AST) -> bool:
    function = getattr(node, "func", None)
    return getattr(function, "id", getattr(function, "attr", None)) == "Genotype"


class LiteralEvaluator:
    """Evaluates Python expressions that hold only data, without running any code.

    It accepts literals, `Genotype(...)`, `range(...)` and variables that were passed to the
    constructor. `Genotype(...)` evaluates to a dict of its fields.
    """

    def __init__(self, names: dict[str, tuple[ast.expr, Any]] | None = None) -> None:
        # `names` maps each variable to its expression and to the variables in scope at that point.
        self.names, self.count = names or {}, 0

    def evaluate(self, node: ast.expr | None, depth: int = 0) -> Any:
        """Return the value of an expression, or raise a ModelError if it is not plain data."""
        self.count += 1
        if depth > MAX_DEPTH or self.count > MAX_VALUES:
            raise ModelError(
                f"it is over the limit of {MAX_DEPTH} levels of nesting or {MAX_VALUES:,} values."
            )
        match node:
            case ast.Constant(value=int() as number) if number >= 1 << 63:
                pass
            case ast.Constant(value=str() | bytes() as text):
                self.count += len(text) // _CHARACTERS_PER_VALUE
                return text
            case ast.Constant(value=value):
                return value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float())):
                return -self.evaluate(node.operand, depth + 1)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                values = [self.evaluate(item, depth + 1) for item in items]
                return tuple(values) if isinstance(node, ast.Tuple) else values
            case ast.Dict(keys=keys, values=items):
                pairs = zip(keys, items, strict=True)
                return {
                    str(self.evaluate(k, depth + 1)): self.evaluate(v, depth + 1) for k, v in pairs
                }
            case ast.Name(id=name) if name in self.names:
                outer = self.names
                assigned, self.names = outer[name]
                try:
                    return self.evaluate(assigned, depth + 1)
                finally:
                    self.names = outer
            case ast.Name(id=name) if name in _JSON_CONSTANTS:
                return _JSON_CONSTANTS[name]
            case ast.Call():
                return self._call(node, depth + 1)
        raise _not_data_error(node)

    def _call(self, node: ast.Call, depth: int) -> Any:
        """Return the value of a call to `Genotype`, `range` or a type such as `np.int64`.

        `node` is the call's syntax tree. A call to any other function raises a ModelError.
        """
        name = getattr(node.func, "id", getattr(node.func, "attr", None))
        if name not in ("Genotype", "range", *_CONVERSIONS):
            raise _not_data_error(node)
        arguments = [self.evaluate(argument, depth) for argument in node.args]
        if name == "Genotype":
            named = {
                str(keyword.arg): self.evaluate(keyword.value, depth) for keyword in node.keywords
            }
            extra_fields = (
                f"field {index + 1}" for index in range(len(GENOTYPE_FIELDS), len(arguments))
            )
            return dict(zip((*GENOTYPE_FIELDS, *extra_fields), arguments, strict=False)) | named
        if name == "range":
            if 1 <= len(arguments) <= 2 and all(
                type(n) is int and 0 <= n < 1000 for n in arguments
            ):
                numbers = list(range(*arguments))
                self.count += len(numbers)
                return numbers
        elif len(arguments) == 1:
            return arguments[0]
        raise _not_data_error(node)


def _not_data_error(node: ast.expr | None) -> ModelError:
    return ModelError(
        f"line {getattr(node, 'lineno', 1)} has code where plain data is needed, and code is "
        "never run. Write the values out."
    )
