"""Learning what bags of marbles have in common (Kemp, Perfors and Tenenbaum, 2007).

The result is the prototype: the probability of each color in a new bag. Both tools sum out each bag's own
proportions, as an expert would.
"""

import numpy as np
import numpyro.distributions as dist
from numpyro import sample
from scipy.special import gammaln

from .problem import Problem

COUNTS = np.array([[4, 1, 0, 0, 1], [4, 0, 1, 1, 0], [4, 0, 0, 0, 2], [0, 0, 0, 1, 0]])
CONCENTRATION = 5.0


def infer_prototype() -> object:
    prototype = sample("prototype", dist.Dirichlet(np.ones(COUNTS.shape[1])))
    sample("counts", dist.DirichletMultinomial(CONCENTRATION * prototype, COUNTS.sum(1)), obs=COUNTS)
    return prototype


def compute_reference() -> np.ndarray:
    """Use importance sampling from a proposal near the posterior, with standard errors of about 0.0001."""
    proposal = 1 + COUNTS.sum(0) / 3
    prototypes = np.random.default_rng(0).dirichlet(proposal, 10**6)
    alphas = CONCENTRATION * prototypes
    log_weights = sum(gammaln(alphas + counts) - gammaln(alphas) for counts in COUNTS) - (
        proposal - 1
    ) * np.log(prototypes)
    return np.average(prototypes, 0, np.exp(log_weights.sum(1)))


PROBLEM = Problem(
    infer_prototype,
    lambda result: [*np.asarray(result.mean)],
    compute_reference,
    target_error=0.001,
    webppl_methods=["SMC", "MCMC"],
    inputs={"counts": COUNTS, "concentration": CONCENTRATION},
)
