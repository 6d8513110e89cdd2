"""`recover`: fitting many simulated data sets, for parameter recovery, power and model recovery."""

import os
import threading
import uuid
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from numpyro.diagnostics import effective_sample_size

from ..diagnostics.errors import ModelError
from ..display.frames import create_label_series
from .density import Density, SiteArrays
from .draws import Draws, Posterior
from .evidence import BridgeSampler
from .formulas.coding import reuse_coding
from .levels import serialize_label
from .reporting import (
    MAX_R_HAT,
    FitWarning,
    check_counts,
    compute_r_hat,
    create_fitting_bar,
    format_r_hat,
    get_element_labels,
    restart_bar,
)
from .responses import ResponseData, Responses
from .sampling import Sampler, SamplerOptions, limit_blas_threads
from .simulation import LabelledValues, simulate_responses
from .sites import Analysis

_fitters_by_study: dict[str, list[_Fitter]] = {}
"""The fitters compiled in this process, by study ID. A worker process retains only its latest study."""
_compile_lock = threading.Lock()
_caller_pids: set[int] = set()
"""The IDs of the processes that called `recover`. Only a forked process inherits another's ID."""


def recover(
    model: Analysis,
    /,
    *args: object,
    runs: int = 100,
    params: Posterior = None,
    fit_with: Analysis | Mapping[str, Analysis] | None = None,
    executor: Executor | None = None,
    draws: int = 500,
    warmup: int = 300,
    chains: int = 2,
    target_accept: float = 0.8,
    max_tree_depth: int = 10,
    interval: float = 0.95,
    seed: int = 0,
    progress: bool = True,
    **kwargs: object,
) -> pd.DataFrame:
    """Simulate data sets from a model, fit each, and compare the estimates with the true values.

    A keyboard interrupt returns the runs that have finished.

    Args:
        model: The analysis that simulates. Every analysis is called with `args` and `kwargs`.
        runs: The number of data sets.
        params: The true values, as a dict or a fit. Other parameters are drawn from their priors.
        fit_with: The analysis to fit, if not `model`. A dict of analyses adds a `log_evidence` column.
        executor: Runs the fits in parallel. Each worker process compiles once.
        draws, warmup, chains, target_accept, max_tree_depth: As in `fit`.
        interval: The posterior probability between the columns `lower` and `upper`.
        seed: Determines the data sets and the fits.
        progress: Whether to show a progress bar in a terminal or notebook.

    Returns:
        A row for each run and parameter, with its `truth` and its `estimate`. A fit that fails has one row,
        with its `error`.

    >>> import numpyro, numpyro.distributions as dist
    >>> def coin(heads):
    ...     numpyro.sample("heads", dist.Binomial(10, numpyro.sample("p", dist.Uniform())), obs=heads)
    >>> recover(coin, [None] * 3, runs=2, params={"p": 0.5})["truth"].tolist()
    [0.5, 0.5]
    """
    check_counts(runs=runs)
    options = SamplerOptions(draws, warmup, chains, target_accept, max_tree_depth)
    if draws < 20 or not 0 < interval < 1:
        raise ModelError(f"recover() needs at least 20 draws and 0 < interval < 1: {draws=}, {interval=}.")
    if executor is not None and not isinstance(executor, Executor):
        raise ModelError("executor must be a concurrent.futures.Executor, as from Dask's get_executor().")
    true_draws = Draws(params, runs)
    responses, true_values = simulate_responses(model, args, kwargs, true_draws, seed, joint=True)
    if len(true_draws.index) < runs:
        raise ModelError(f"params has only {len(true_draws.index)} draws for {runs} runs. Reduce runs.")
    data_sets = [{name: site.value[run] for name, site in responses.items()} for run in range(runs)]
    examples = {name: replace(site, value=site.value[:1]) for name, site in responses.items()}
    is_comparison = isinstance(fit_with, Mapping)
    analyses = dict(fit_with) if isinstance(fit_with, Mapping) else {"": fit_with or model}
    analyses = {name: reuse_coding(analysis, true_draws.dataset.attrs) for name, analysis in analyses.items()}
    study = _Study(analyses, args, kwargs, examples, options, interval, seed, is_comparison)
    finished_runs: list[list[_FitResult]] = []
    _caller_pids.add(os.getpid())
    try:
        with limit_blas_threads(), create_fitting_bar(runs, progress) as bar:
            # An error in a model is raised here, and not once for each run.
            if executor:
                study.create_densities()
            else:
                study.get_fitters()
            restart_bar(bar, "recovering")
            with closing(_execute_runs(study, data_sets, executor)) as run_results:
                for results in run_results:
                    finished_runs.append(results)
                    bar.update()
    except KeyboardInterrupt:
        if not finished_runs:
            raise
        message = f"Interrupted. The table has the {len(finished_runs)} runs that finished."
        warnings.warn(message, FitWarning, stacklevel=2)
    finally:
        _fitters_by_study.pop(study.id, None)
    table = _build_table([result for results in finished_runs for result in results], true_values)
    return table if is_comparison else table.drop(columns="analysis")


class _FitResult(NamedTuple):
    run: int
    analysis: str
    summary: pd.DataFrame
    """A row for each element of each parameter or, if the fit failed, a single `error`."""
    warning: str = ""

    @classmethod
    def from_error(cls, run: int, analysis: str, error: Exception) -> _FitResult:
        return cls(run, analysis, pd.DataFrame({"error": [f"{type(error).__name__}: {error}"]}))


@dataclass
class _Study:
    """The worker inputs that all runs share. They are pickled, so they include no compiled function."""

    analyses: dict[str, Analysis]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    example_responses: dict[str, Responses]
    options: SamplerOptions
    interval: float
    seed: int
    estimates_evidence: bool
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    is_x64: bool = field(default_factory=lambda: jax.dtypes.canonicalize_dtype(float) == np.float64)

    def create_densities(self) -> dict[str, Density]:
        densities = {}
        for name, model in self.analyses.items():
            densities[name] = Density(model, self.args, self.kwargs, self.example_responses)
            observed_sites = {site for site, metadata in densities[name].sites.items() if metadata.is_data}
            if unmatched := observed_sites ^ self.example_responses.keys():
                raise ModelError(
                    f"Site {min(unmatched)!r} is either simulated or fitted as data, but not both. Every "
                    "analysis must observe the same sites, with obs=."
                )
        return densities

    def get_fitters(self) -> list[_Fitter]:
        """Return a fitter for each analysis, which is compiled at the first call in each process."""
        if _caller_pids and os.getpid() not in _caller_pids:
            raise ModelError(
                "JAX cannot run in a forked process. Give the executor "
                'mp_context=multiprocessing.get_context("spawn").'
            )
        if fitters := _fitters_by_study.get(self.id):
            return fitters
        with _compile_lock:
            if self.id not in _fitters_by_study:
                if not _caller_pids:  # A worker process takes its precision from the caller.
                    jax.config.update("jax_enable_x64", self.is_x64)
                    _fitters_by_study.clear()
                densities = self.create_densities()
                _fitters_by_study[self.id] = [_Fitter(self, name, densities[name]) for name in densities]
            return _fitters_by_study[self.id]

    def fit_analyses(self, run: int, data: ResponseData) -> list[_FitResult]:
        results = []
        for fitter in self.get_fitters():
            try:
                results.append(fitter.fit_run(run, data))
            except Exception as error:
                results.append(_FitResult.from_error(run, fitter.analysis, error))
        return results


def _execute_runs(
    study: _Study, data_sets: Sequence[ResponseData], executor: Executor | None
) -> Generator[list[_FitResult]]:
    """Yield each run's results as it finishes. Closing the generator cancels the pending runs."""
    if executor is None:
        yield from (study.fit_analyses(run, data) for run, data in enumerate(data_sets))
        return
    futures = {executor.submit(study.fit_analyses, run, data): run for run, data in enumerate(data_sets)}
    try:
        for future in as_completed(futures):
            try:
                yield future.result()
            except Exception as error:
                yield [_FitResult.from_error(futures[future], name, error) for name in study.analyses]
    finally:
        for future in futures:
            future.cancel()


class _Fitter:
    """One analysis, compiled for any of a study's data sets."""

    def __init__(self, study: _Study, analysis: str, density: Density) -> None:
        def sample_values(positions: jax.Array, seed: int, data: ResponseData) -> SiteArrays:
            rows = positions, jax.random.split(jax.random.key(seed), len(positions))
            return jax.lax.map(lambda row: density.sample_discrete_posterior(*row, data=data).values, rows)

        self.study, self.analysis, self.density = study, analysis, density
        self.bridge_sampler = BridgeSampler(density) if study.estimates_evidence else None
        self.sampler, self.sample_values = Sampler(density, study.options), jax.jit(sample_values)

    def fit_run(self, run: int, data: ResponseData) -> _FitResult:
        rng = np.random.default_rng([self.study.seed, run])
        samples = self.sampler.sample_chains(rng, data)
        if samples.is_interrupted:
            raise KeyboardInterrupt
        positions = np.concatenate(samples.positions)
        values = jax.device_get(self.sample_values(positions, rng.integers(2**31), data))
        parts = [self._summarize_parameter(name, values[name]) for name in self.density.result_sites]
        summary = pd.concat(parts, ignore_index=True).assign(divergences=samples.stats["diverging"].sum())
        for column in ("label", "estimate"):
            summary[column] = create_label_series(summary[column].tolist())
        if self.bridge_sampler:
            evidence = self.bridge_sampler.estimate_evidence(samples.positions, data, rng).evidence
            summary = summary.assign(log_evidence=evidence.log_evidence, evidence_error=evidence.error)
        return _FitResult(run, self.analysis, summary, " ".join(self.sampler.diagnose_chains(samples)))

    def _summarize_parameter(self, name: str, draws: np.ndarray) -> pd.DataFrame:
        options, interval = self.study.options, self.study.interval
        labels = get_element_labels(self.density.get_levels(name), draws.shape[1:])
        chains = draws.reshape(options.chains, options.draws, -1).astype(float)
        if name in self.density.discrete:
            modes = [np.bincount(column).argmax() for column in draws.reshape(len(draws), -1).T]
            estimate, lower, upper = self.density.decode_value(name, np.array(modes)), np.nan, np.nan
        else:
            estimate = chains.mean((0, 1))
            lower, upper = np.quantile(chains, [(1 - interval) / 2, (1 + interval) / 2], (0, 1))
        with np.errstate(all="ignore"):
            diagnostics = {"r_hat": compute_r_hat(chains), "ess": effective_sample_size(chains)}
        table = pd.DataFrame({"parameter": name, "label": pd.Series(labels, dtype=object)})
        return table.assign(estimate=estimate.astype(object), lower=lower, upper=upper, **diagnostics)


def _build_table(results: list[_FitResult], true_values: dict[str, LabelledValues]) -> pd.DataFrame:
    truths = {}
    for name, (values, levels) in true_values.items():
        labels, columns = get_element_labels(levels, values.shape[1:]), values.reshape(len(values), -1).T
        for label, column in zip(labels, columns.tolist(), strict=True):
            truths[name, serialize_label(label)] = column
    results, parts = sorted(results, key=lambda result: result.run), []
    for run, analysis, summary, _ in results:
        if "error" not in summary:
            keys = zip(summary["parameter"], map(serialize_label, summary["label"]), strict=True)
            truth = [truths[key][run] if key in truths else np.nan for key in keys]
            summary = summary.assign(truth=create_label_series(truth))
        parts.append(summary.assign(run=run, analysis=analysis))
    table = pd.concat(parts, ignore_index=True)
    key_columns = ["run", "analysis", "parameter", "label", "truth", "estimate"]
    other_columns = table.columns.difference([*key_columns, "error"], sort=False)
    table = table.reindex(columns=[*key_columns, *other_columns, "error"])
    for message in _diagnose_fits(results, table):
        warnings.warn(message, FitWarning, stacklevel=3)
    return table


def _diagnose_fits(results: list[_FitResult], table: pd.DataFrame) -> Iterator[str]:
    """Yield the message of each `FitWarning`, or raise an error if every fit failed."""
    errors = table["error"].dropna().tolist()
    if len(errors) == len(results):
        raise ModelError(f"Every run failed, the first with {errors[0]}")
    if messages := [result.warning for result in results if result.warning]:
        yield f"In {len(messages)} of {len(results)} fits: {messages[0]}"
    if errors:
        yield f"{len(errors)} of {len(results)} fits failed, and have only an error. The first: {errors[0]}"
    if unconverged_count := len(table[table["r_hat"] > MAX_R_HAT].groupby(["run", "analysis"])):
        worst_row = table.loc[table["r_hat"].idxmax()]
        yield (
            f"R-hat is above {MAX_R_HAT} in {unconverged_count} of {len(results)} fits, and reaches "
            f"{format_r_hat(*worst_row[['parameter', 'label', 'r_hat']])} in run {worst_row['run']}. "
            "Try more warmup and draws."
        )
