"""Predicting which object a word refers to, from a word-by-object association matrix.

The model is in the module `listener`. The other modules prepare its arguments.

- `listener`: the equations, from arrays to probabilities.
- `predict`: the same for labelled matrices, and for one trial or many.
- `labels`, `lookup` and `columns`: labels, their indices in a matrix, and pandas columns of them.
- `matrix`, `trials` and `validation`: validated arrays from the user's arguments.
- `batching` and `arrays`: evaluation of many trials, in double precision unless an argument is traced.
- `files`: readers for the files of R, pandas and spreadsheets.
"""

from .files.matrices import read_matrix
from .listener import compute_referent_probs
from .lookup import NovelLabelWarning
from .predict import predict_referent, predict_referents

__all__ = [
    "NovelLabelWarning",
    "compute_referent_probs",
    "predict_referent",
    "predict_referents",
    "read_matrix",
]
