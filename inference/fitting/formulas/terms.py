"""Expands a formula in lme4's notation into terms.

`formulae` supplies the syntax tree. Its own expansion merges `(1 | g) + (0 + x | g)` with `(1 + x | g)`, and
its design matrices call any function in the caller's scope, so neither is used. Nothing here is evaluated.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from formulae import expr
from formulae.parser import ParseError, Parser
from formulae.scanner import ScanError, Scanner

from ...diagnostics.errors import ModelError, abbreviate_value

MAX_COLUMN_COUNT = 1000
CONTRASTS = ("treatment", "sum", "helmert", "sdif", "poly")
TRANSFORMS = ("center", "scale", "log")


class Variable(NamedTuple):
    """A column of the data, with the functions that the formula applies to it."""

    column: str
    function: str = ""
    """One of `CONTRASTS` or `TRANSFORMS`, or empty if the column's dtype selects the coding."""
    reference: str | None = None
    inner_function: str = ""
    """`log`, if `function` centers or scales the column's logarithm."""

    @property
    def name(self) -> str:
        argument = f"{self.inner_function}({self.column})" if self.inner_function else self.column
        return f"{self.function}({argument})" if self.function in TRANSFORMS else argument


type Term = tuple[Variable, ...]
"""An interaction of variables. The intercept has none."""


class Formula(NamedTuple):
    name: str
    terms: list[Term]
    groups: dict[tuple[str, ...], list[EffectBlock]]
    """The effects that vary by each combination of grouping columns."""


class EffectBlock(NamedTuple):
    """The terms to the left of one `|` or `||`."""

    terms: list[Term]
    is_correlated: bool


class _Scanner(Scanner):
    """Adds R's operators `||` and `^`."""

    def scan_token(self) -> None:
        for lexeme, kind in (("||", "PIPE"), ("^", "STAR_STAR")):
            if self.code.startswith(lexeme, self.current):
                self.current += len(lexeme)
                return self.add_token(kind)
        return super().scan_token()


def parse_formula(text: str) -> Formula:
    if not isinstance(text, str):
        raise ModelError(f'formula must be text, such as "alpha ~ condition", not {abbreviate_value(text)}.')
    try:
        return _parse_text(text)
    except (ParseError, ScanError) as error:
        raise ModelError(f"The formula {text!r} is invalid. {str(error).rstrip('.')}.") from None


@lru_cache
def _parse_text(text: str) -> Formula:
    try:
        parser = Parser(_Scanner(text).scan(add_intercept=False))
    except IndexError:
        raise ScanError("A backquote is not closed") from None
    tree = parser.parse()
    if not parser.at_end():
        raise ParseError(f"{parser.peek().lexeme!r} is unexpected. Check the operators and parentheses")
    if not (isinstance(tree, expr.Binary) and tree.operator.kind == "TILDE"):
        raise ParseError('It needs a name for the result and a ~, as in "alpha ~ condition"')
    groups: dict[tuple[str, ...], list[EffectBlock]] = {}
    terms = _TermExpander(groups).expand_terms(tree.right, [()])
    if not terms and not groups:
        raise ParseError("It has no terms")
    return Formula(_get_name(tree.left), terms, groups)


class _TermExpander:
    """Expands one side of `~` or `|` by R's rules. Group effects are added to `groups`, if it is given."""

    def __init__(self, groups: dict[tuple[str, ...], list[EffectBlock]] | None = None) -> None:
        self.groups = groups
        self.variable_order: dict[Variable, int] = {}

    def expand_terms(self, node: object, implicit_terms: list[Term]) -> list[Term]:
        return sorted(self._add_terms(implicit_terms, node), key=len)

    def _add_terms(self, terms: list[Term], node: object, is_operand: bool = False) -> list[Term]:
        match node:
            case expr.Grouping(expression=expression):
                # A `-` within parentheses removes no earlier term but the intercept.
                added_terms = self._add_terms([term for term in terms if not term], expression, is_operand)
                terms = [term for term in terms if term]
            case expr.Literal(value=0 | 1) if is_operand:
                raise ParseError("Write 0 and 1 outside any interaction, as in 0 + a * b or a * b - 1")
            case expr.Literal(value=0):
                return [term for term in terms if term]
            case expr.Literal(value=1):
                added_terms: list[Term] = [()]
            case expr.Binary() | expr.Unary() if node.operator.kind in ("PLUS", "MINUS"):
                if isinstance(node, expr.Binary):
                    terms = self._add_terms(terms, node.left, is_operand)
                if node.operator.kind == "PLUS":
                    return self._add_terms(terms, node.right, is_operand)
                is_intercept = isinstance(node.right, expr.Literal) and node.right.value == 1
                removed_terms = [()] if is_intercept and not is_operand else self._expand_operand(node.right)
                return [term for term in terms if term not in removed_terms]
            case expr.Binary() if node.operator.kind == "PIPE":
                if self.groups is None or is_operand:
                    raise ParseError("A group effect can only be added, as in 1 + (1 + x | participant)")
                for columns, block in _expand_group_effects(node):
                    columns = next((key for key in self.groups if {*key} == {*columns}), columns)
                    self.groups.setdefault(columns, []).append(block)
                return terms
            case expr.Binary():
                added_terms = self._expand_product(node)
            case _:
                variable = _read_variable(node)
                self.variable_order.setdefault(variable, len(self.variable_order))
                added_terms = [(variable,)]
        return [*dict.fromkeys(terms + added_terms)]

    def _expand_operand(self, node: object) -> list[Term]:
        if terms := self._add_terms([], node, is_operand=True):
            return terms
        raise ParseError("An operand has no terms")

    def _expand_product(self, node: expr.Binary) -> list[Term]:
        left = self._expand_operand(node.left)
        match node.operator.kind, node.right:
            case "STAR_STAR", expr.Literal(value=int(degree)) if degree > 0 and len(left) > 1:
                terms = left
                for _ in range(min(degree, len(left)) - 1):
                    terms = [*dict.fromkeys(terms + self._interact_terms(terms, left))]
                return terms
            case "STAR_STAR", _:
                raise ParseError("A power crosses terms, as in (a + b + c)^2. For a square, add a column")
            case "COLON", _:
                return self._interact_terms(left, self._expand_operand(node.right))
            case "STAR", _:
                right = self._expand_operand(node.right)
                return left + right + self._interact_terms(left, right)
            case "SLASH", _:
                return left + self._interact_terms(
                    [self._merge_terms(left)], self._expand_operand(node.right)
                )
        raise ParseError(f"The operator {node.operator.lexeme} is not supported")

    def _interact_terms(self, left: list[Term], right: list[Term]) -> list[Term]:
        if max(len(left), len(right)) > MAX_COLUMN_COUNT:
            raise ParseError(f"It has more than {MAX_COLUMN_COUNT:,} terms")
        return [*dict.fromkeys(map(self._merge_terms, product(left, right)))]

    def _merge_terms(self, terms: Iterable[Term]) -> Term:
        variables = {variable for term in terms for variable in term}
        return tuple(sorted(variables, key=self.variable_order.__getitem__))


def _expand_group_effects(node: expr.Binary) -> list[tuple[tuple[str, ...], EffectBlock]]:
    block = EffectBlock(_TermExpander().expand_terms(node.left, [()]), node.operator.lexeme == "|")
    groupings = _TermExpander().expand_terms(node.right, [])
    has_function = any(variable.function for grouping in groupings for variable in grouping)
    if not (block.terms and groupings and all(groupings)) or has_function:
        raise ParseError("A group effect needs terms before its |, and plain column names after it")
    return [(tuple(variable.column for variable in grouping), block) for grouping in groupings]


def _read_variable(node: object) -> Variable:
    if isinstance(node, expr.Literal):
        raise ParseError(f"{node.value!r} is not a column. Compute arithmetic as a column of the data")
    if not isinstance(node, expr.Call):
        return Variable(_get_name(node))
    function = _get_name(node.callee)
    match function, node.args:
        case "center" | "scale", [expr.Call() as call] if _read_variable(call).function == "log":
            return _read_variable(call)._replace(function=function, inner_function="log")
        case _, [expr.Variable() | expr.QuotedName() as column] if function in TRANSFORMS:
            return Variable(_get_name(column), function)
        case "C" | "factor" | "as.factor", [expr.Variable() | expr.QuotedName() as column, *options]:
            variable = Variable(_get_name(column), "treatment")
            for option in options:
                variable = _apply_factor_option(variable, option)
            return variable
    raise ParseError(
        f"This call of {function}() is not supported. The functions are C(), factor(), center(), scale() and "
        "log(), of one column each, and scale(log()). Compute anything else as a column of the data"
    )


def _apply_factor_option(variable: Variable, option: object) -> Variable:
    match option:
        case expr.Assign(value=expr.Literal(value=level)) if _get_name(option.name) == "reference":
            return variable._replace(reference=str(level))
        case expr.Variable() if _get_name(option).lower().removeprefix("contr.") in CONTRASTS:
            return variable._replace(function=_get_name(option).lower().removeprefix("contr."))
    raise ParseError(f'After its column, C() takes one of {", ".join(CONTRASTS)}, or reference="level"')


def _get_name(node: object) -> str:
    match node:
        case expr.Variable(level=None):
            return node.name.lexeme
        case expr.QuotedName():
            return node.expression.lexeme[1:-1]
    raise ParseError(
        "A plain name is expected. Put an unusual column name in backquotes, as in `word length`"
    )
