"""A user's formula in u, parsed into steps that any kind of number can run. Nothing is executed."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

LONGEST = 500
FUNCTIONS = ("log", "exp", "sqrt")
BINARY = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "^"}
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "negate": operator.neg,
}
_TOKEN = re.compile(
    r"\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?)"
    r"|(?P<name>[a-z_][a-z_0-9]*)|(?P<sign>\*\*|[-+*/^()])|(?P<other>\S))"
)


def refusal(formula: str, cause: str) -> ValueError:
    shown = formula if len(formula) <= 60 else formula[:57] + "..."
    return ValueError(f"the formula 'f:{shown}' {cause}")


def parse(formula: str) -> list[str]:
    """The steps in postfix order: "u", numbers as they were written, operators and functions."""
    if len(formula) > LONGEST:
        raise refusal(formula, f"has {len(formula)} characters, and the limit is {LONGEST}")
    words: list[str] = []
    numbers: dict[str, str] = {}  # Python sees a name in place of each, so that none is rounded
    for token in _TOKEN.finditer(formula):
        word = token[0].strip()
        if token["other"]:
            raise refusal(formula, f"has a syntax error: unexpected {word!r}")
        if token["name"] and word not in ("u", *FUNCTIONS):
            raise refusal(
                formula, f"has the unknown name {word!r}; it may use u, log, exp and sqrt"
            )
        if token["number"]:
            if math.isinf(float(word)) or re.search(r"e[+-]?[0-9]{5}", word):
                raise refusal(formula, f"has a number too large or small to evaluate: {word}")
            numbers[f"n{len(words)}"], word = word, f"n{len(words)}"
        words.append("**" if word == "^" else word)

    invalid = refusal(formula, "has a syntax error; write it as in 'f:2*u*log(u) + (u-1)^2'")
    try:
        pending: list[ast.expr] = [ast.parse(" ".join(words), mode="eval").body]
    except (SyntaxError, MemoryError):  # the second is how Python's parser reports deep nesting
        raise invalid from None
    steps = []
    while pending:
        match pending.pop():
            case ast.Name(name) if name not in FUNCTIONS:
                steps.append(numbers.get(name, name))
            case ast.BinOp(left, sign, right):
                steps.append(BINARY[type(sign)])
                pending += [left, right]
            case ast.UnaryOp(sign, operand):
                steps += ["negate"] * isinstance(sign, ast.USub)
                pending.append(operand)
            case ast.Call(ast.Name(name), [argument], []) if name in FUNCTIONS:
                steps.append(name)
                pending.append(argument)
            case _:
                raise invalid
    return steps[::-1]


def evaluate(
    steps: list[str],
    u: Any,
    number: Callable[[str], Any],
    operations: Mapping[str, Callable[..., Any]],
) -> Any:
    """`operations` has ARITHMETIC's keys, "^" and the FUNCTIONS."""
    stack = []
    for step in steps:
        if step not in operations:
            stack.append(u if step == "u" else number(step))
        elif step in BINARY.values():
            right = stack.pop()
            stack[-1] = operations[step](stack[-1], right)
        else:
            stack[-1] = operations[step](stack[-1])
    return stack[0]
