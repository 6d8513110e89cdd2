"""Cross-situational word learning: from training trials to an association matrix, and on to a test.

The models and their scoring follow the R package XSLmodels by Kachergis, Braginsky and Liang.
"""

from .agents import rsa_listener, rsa_speaker
from .analyses import choice_analysis, decay_analysis
from .condition_files import read_conditions
from .conditions import Condition, ambiguous_example, unambiguous_example
from .fgt import FGT2009, Posterior
from .learners import Baseline, BayesianDecay, Learner
from .scoring import Run, forced_choice, get_perf, run
from .training import Training

__all__ = [
    "FGT2009",
    "Baseline",
    "BayesianDecay",
    "Condition",
    "Learner",
    "Posterior",
    "Run",
    "Training",
    "ambiguous_example",
    "choice_analysis",
    "decay_analysis",
    "forced_choice",
    "get_perf",
    "read_conditions",
    "rsa_listener",
    "rsa_speaker",
    "run",
    "unambiguous_example",
]
