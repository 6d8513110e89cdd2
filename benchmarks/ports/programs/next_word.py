"""The word after "tall John" under a probabilistic context-free grammar.

From *The Design and Implementation of Probabilistic Programming Languages*, "Early, incremental evidence".
The book limits the number of executions; this limits the depth of the tree, so that the answer is exact.
"""

import numpyro
from gricean.inference import Choice, infer, require

from ..port import Port

WORDS = {
    "N": (["John", "soup"], [0.6, 0.4]),
    "A": (["tall", "salty"], [0.6, 0.4]),
}
RULES = {"S": ([["NP", "V", "NP"], ["NP", "V"]], [0.4, 0.6]), "NP": ([["A", "NP"], ["N"]], [0.4, 0.6])}
MAX_DEPTH = 4


def expand_symbol(symbol, depth, lexicon):
    if symbol in lexicon:
        return [numpyro.sample(None, Choice(*lexicon[symbol]))]
    require(depth < MAX_DEPTH)
    children = numpyro.sample(None, Choice(*RULES[symbol]))
    return [word for child in children for word in expand_symbol(child, depth + 1, lexicon)]


@infer
def predict_word(runs_weight):
    sentence = expand_symbol("S", 0, {**WORDS, "V": (["loves", "hates", "runs"], [0.3, 0.3, runs_weight])})
    require(sentence[:2] == ["tall", "John"])
    return sentence[2]


PORT = Port(predict_word, "runs_weight", 0.4)
