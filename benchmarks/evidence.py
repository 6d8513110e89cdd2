"""How often a marginal likelihood is within two standard errors: `python -m benchmarks.evidence [SEEDS]`.

Each seed is a new run of NUTS, 4 × 1,000 draws, and of bridge sampling.
"""

import sys
from functools import partial

import numpy as np
import numpyro
import numpyro.distributions as dist
from gricean.inference.fitting.density import Density
from gricean.inference.fitting.evidence import BridgeSampler
from gricean.inference.fitting.sampling import Sampler, SamplerOptions
from gricean.models.textbook import reference_game_bda as bda
from scipy import stats

rng = np.random.default_rng(0)
COUNTS, X, Y = rng.poisson(5, 100), rng.normal(size=(50, 20)) + rng.normal(size=(50, 1)), rng.normal(size=50)


def model_rates(size: int) -> None:
    rate = numpyro.sample("rate", dist.Gamma(2, 0.5).expand([size]))
    numpyro.sample("counts", dist.Poisson(rate), obs=COUNTS[:size])


def model_regression() -> None:
    numpyro.sample("y", dist.Normal(X @ numpyro.sample("slopes", dist.Normal().expand([20]))), obs=Y)


if __name__ == "__main__":
    cases = {
        f"{n} Poisson rates": (partial(model_rates, n), stats.nbinom.logpmf(COUNTS[:n], 2, 1 / 3).sum())
        for n in (1, 10, 100)
    }
    cases["20 correlated slopes"] = (
        model_regression,
        stats.multivariate_normal(cov=X @ X.T + np.eye(50)).logpdf(Y),
    )
    cases["The reference game"] = bda.analysis, float(bda.grid_posterior(400).log_evidence)
    options = SamplerOptions(draws=1000, warmup=300, chains=4, target_accept=0.8)
    for name, (model, expected) in cases.items():
        density, results = Density(model, (), {}), []
        sampler, bridge = Sampler(density, options), BridgeSampler(density)
        for seed in range(int(sys.argv[1]) if sys.argv[1:] else 200):
            positions = sampler.sample_chains(np.random.default_rng(seed), {}).positions
            results.append(bridge.estimate_evidence(positions, {}, np.random.default_rng([1, seed])).evidence)
        estimates, errors = np.transpose(results)
        print(
            f"{name}: {np.mean(abs(estimates - expected) < 2 * errors):.1%} covered; bias "
            f"{np.mean(estimates - expected):.4f} ± {estimates.std():.4f}, reported error {errors.mean():.4f}"
        )
