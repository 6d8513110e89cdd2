"""Uses each dependency once: a model, its table and plot, a fit that is saved and loaded, and a file."""

import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from gricean.inference import Choice, fit, infer, optimize, per, predictions
from gricean.models import read_matrix
from gricean.models import word_learning as wl
from gricean.models.textbook import hyperbole


@infer
def speaker(p):
    return numpyro.sample("word", Choice(["dax", "wug"], [p, 1 - p]))


def analysis(trials):
    speakers = speaker.over({"p": per(trials["participant"], "p", dist.Beta(1, 1))})
    numpyro.sample("said", speakers, obs=trials["said"])
    return speakers


assert "10000" in str(hyperbole.pragmatic_listener(10000).marginal("price"))
speaker(0.25).plot().figure.savefig("speaker.png")

trials = pd.DataFrame({"participant": ["ann"] * 8, "said": ["dax", "dax", "dax", "wug"] * 2})
assert np.allclose(optimize(analysis, trials, starts=1).params["p"], 0.75, atol=1e-4)
fit(analysis, trials, draws=1000, warmup=300, chains=2).to_netcdf("fit.nc")
posterior = az.from_netcdf("fit.nc")
assert abs(az.summary(posterior)["mean"].astype(float).item() - 0.7) < 0.05
assert len(predictions(analysis, posterior, trials))

wl.Baseline().learn(wl.unambiguous_example()).to_csv("matrix.csv", encoding="utf-16")
assert read_matrix("matrix.csv").loc["1"].tolist() == [2, 1, 1]
