"""Learning a concept, as a formula in disjunctive normal form, from labelled examples.

    formula     → conjunction | conjunction ∨ formula
    conjunction → literal | literal ∧ conjunction
    literal     → feature i has value v
    P(formula | examples) ∝ P(formula) ε^(misclassified examples) (1 − ε)^(other examples)

After Goodman, Tenenbaum, Feldman and Griffiths (2008), "A rational analysis of rule-based concept learning",
with fixed production probabilities in place of their Dirichlet prior. The default items are the 5-4 category
structure of Medin and Schaffer (1978). An item is a string with one binary digit for each feature.
"""

import math
from collections.abc import Mapping, Sequence

import numpyro

from ...inference import Choice, infer

type Formula = list[list[tuple[int, str]]]
"""A disjunction of conjunctions of literals. A literal is a feature's index and its value."""

EXAMPLES = dict.fromkeys(["0001", "0101", "0100", "0010", "1000"], True)
EXAMPLES |= dict.fromkeys(["0011", "1001", "1110", "1111"], False)
TRANSFER_ITEMS = ("0110", "0111", "0000", "1101", "1010", "1100", "1011")
OUTLIER_RATE = math.exp(-1.5)
RECURSION_RATE = 0.3


def sample_formula(feature_count: int) -> Formula:
    """Sample a formula over `feature_count` binary features from the grammar."""
    literals = Choice([(index, value) for index in range(feature_count) for value in "01"])
    continues = Choice([False, True], [1 - RECURSION_RATE, RECURSION_RATE])
    formula: Formula = []
    while not formula or numpyro.sample(f"or {len(formula)}", continues):
        conjunction, disjunct_index = [], len(formula)
        while not conjunction or numpyro.sample(f"and {disjunct_index} {len(conjunction)}", continues):
            conjunction.append(numpyro.sample(f"literal {disjunct_index} {len(conjunction)}", literals))
        formula.append(conjunction)
    return formula


def evaluate_formula(formula: Formula, item: str) -> bool:
    """Return whether `formula` is true of `item`."""
    return any(all(item[index] == value for index, value in conjunction) for conjunction in formula)


@infer(samples=10_000)
def learner(
    examples: Mapping[str, bool] = EXAMPLES,
    items: Sequence[str] = TRANSFER_ITEMS,
    outlier_rate: float = OUTLIER_RATE,
) -> dict[str, bool]:
    """Infers which of `items` belong to the concept.

    Args:
        examples: For each training item, whether it belongs to the concept.
        items: The items to classify.
        outlier_rate: ε, the probability that an example is mislabelled.

    >>> print(f"{learner().marginal('0000').prob(True):.1f}")
    1.0
    """
    formula = sample_formula(len(items[0]))
    error_count = sum(evaluate_formula(formula, item) != label for item, label in examples.items())
    correct_count = len(examples) - error_count
    numpyro.factor("labels", error_count * math.log(outlier_rate) + correct_count * math.log1p(-outlier_rate))
    return {item: evaluate_formula(formula, item) for item in items}
