"""Running an analysis once for each draw of its parameters, and simulating its responses."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import lax
from numpyro import handlers
from numpyro.distributions import Distribution

from ..diagnostics.errors import ModelError
from ..distributions.choice import get_finite_measure, is_plain_choice
from ..distributions.columns import factorize_cells
from ..distributions.values import is_varying
from ..ir.ops import Array
from .dataflow import find_possible_rows
from .discrete import Assignment, Branch, DiscreteParameter, SubstituteDiscrete, enumerate_branches
from .draws import Draws, SampleDimensionsFound, SubstituteDraw
from .formulas.coding import reuse_coding
from .labels import encode_labels
from .levels import Levels
from .observed import IMPOSSIBLE_ROW_MESSAGE
from .programs import compile_closure
from .responses import Responses, resample_site
from .site_metadata import is_imputation_site
from .sites import (
    Analysis,
    SampleHandler,
    Site,
    find_components,
    find_rows,
    get_observation_mask,
    get_value,
    split_mask,
    trace_sites,
)


class BranchResult[T](NamedTuple):
    """One branch of an analysis, run for every draw."""

    output: T
    discrete: dict[str, DiscreteParameter]
    discrete_indices: dict[str, np.ndarray]
    is_selected: np.ndarray
    """Whether each draw selects this branch."""


def map_over_draws[T](
    run_draw: Callable[[Callable[[], object], jax.Array], tuple[T, object]],
    call_model: Callable[[], object],
    draws: Draws,
    seed: int,
) -> list[BranchResult[T]]:
    """Stack the outputs of `run_draw` over the draws, for each branch of an analysis.

    Args:
        run_draw: Takes a function that runs the analysis at one draw, and a random key. It returns a pytree
            of outputs, and the terms of the likelihood.
        call_model: The analysis, with its arguments.
        draws: The parameters' values. Missing parameters are drawn from their priors.
        seed: The seed of all random draws.
    """
    encoder, draw_count, results = encode_labels(allow_blank_data=True), len(draws.index), []
    call_model = reuse_coding(call_model, draws.dataset.attrs, draws.find_drawn_vectors())

    def is_response(name: str) -> bool:
        return draws.is_fitted and not draws.has_values(name) and not draws.is_listed(name, "parameters")

    def map_branch(branch: Branch) -> dict[str, DiscreteParameter]:
        discrete: dict[str, DiscreteParameter] = {}

        def trace_draw(draw_index: jax.Array, key: jax.Array) -> tuple[tuple[T, Assignment], object]:
            prior_key, response_key = jax.random.split(jax.random.fold_in(key, draw_index))
            substitute_draw = SubstituteDraw(draws, draw_index)
            substitute_discrete = SubstituteDiscrete(branch, substitute_draw.select_indices, is_response)

            def run_analysis() -> object:
                with encoder, substitute_discrete:
                    return call_model()

            with handlers.seed(rng_seed=prior_key), substitute_draw:
                output, log_probs = run_draw(run_analysis, response_key)
            discrete.update(substitute_discrete.parameters)
            return (output, substitute_draw.discrete_indices), log_probs

        def map_draws(seed: jax.Array) -> tuple[tuple[T, Assignment], list[jax.Array]]:
            key, indices = jax.random.key(seed), np.arange(draw_count)
            return lax.map(lambda index: find_possible_rows(partial(trace_draw, index, key)), indices)

        program = encoder.trace_until_labels_converge(partial(compile_closure, map_draws, seed))
        (output, indices), possible_rows = program(seed)
        indices, is_selected = jax.device_get(indices), np.ones(draw_count, bool)
        for name, parameter in discrete.items():
            if not parameter.levels:
                is_selected &= indices[name] == branch.get(name, 0)
        for is_possible in jax.device_get(possible_rows):
            _check_rows_possible(is_possible, is_selected)
        results.append(BranchResult(output, discrete, indices, is_selected))
        return discrete

    try:
        enumerate_branches(map_branch)
    except SampleDimensionsFound as found:
        draws.reinterpret_as_draws(found.ndim)
        return map_over_draws(run_draw, call_model, draws, seed)
    for name in draws.known_values:
        if name not in draws.used_names:
            raise ModelError(
                f"A value was given for {name!r}, but the model samples no such parameter. Check its "
                "spelling; a deterministic or fixed site cannot be set."
            )
    return results


def _check_rows_possible(is_possible: np.ndarray, is_selected: np.ndarray) -> None:
    is_impossible = ~is_possible.reshape(len(is_selected), -1)[is_selected]
    if is_impossible.any():
        draws = f"{is_impossible.any(1).sum()} of {len(is_selected)} draws"
        row = f" and the row at position {is_impossible.any(0).argmax()}" if is_possible.ndim > 1 else ""
        raise ModelError(f"For {draws}{row}, {IMPOSSIBLE_ROW_MESSAGE}")


def compute_log_likelihood(
    trace: Mapping[str, Site], response_sites: Container[str] = ()
) -> dict[str, jax.Array]:
    """Return the log-probability at each site that is observed, is blank or is among `response_sites`."""
    return {
        name: jnp.asarray(site["fn"].log_prob(get_value(site)))
        for name, site in trace.items()
        if site.get("is_observed") or "is_blank" in site or name in response_sites
    }


class LabelledValues(NamedTuple):
    values: np.ndarray
    levels: Levels | None


class Simulation(NamedTuple):
    responses: dict[str, Responses]
    true_values: dict[str, LabelledValues]
    """For a joint simulation, the parameters and deterministic sites."""


@jax.tree_util.register_static
@dataclass(eq=False)
class _Layout:
    """The part of `_SimulatedSites` that is the same in every draw."""

    responses: dict[str, Responses]
    levels: dict[str, Levels]


@jax.tree_util.register_static
@dataclass(eq=False)
class _Constant:
    """An output that is the same in every draw, and so is stored once."""

    array: np.ndarray


def _broadcast_output(array: Array | bool, shape: tuple[int, ...]) -> Array | _Constant:
    return jnp.broadcast_to(array, shape) if is_varying(array) else _Constant(np.broadcast_to(array, shape))


class _SimulatedSites(NamedTuple):
    """The outputs of one draw of one branch."""

    layout: _Layout
    arrays: dict[str, dict[str, Array | _Constant]]
    """For each response site, the array fields of its `Responses`."""
    is_invalid: dict[str, Array]
    true_values: dict[str, Array | float]


def simulate_responses(
    model: Analysis,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    draws: Draws,
    seed: int,
    joint: bool = False,
) -> Simulation:
    """Simulate responses for each draw. With `joint`, later sites depend on the simulated responses."""
    simulate_draw = partial(_simulate_draw, is_fitted=draws.is_fitted, joint=joint)
    branches = map_over_draws(simulate_draw, partial(model, *args, **kwargs), draws, seed)
    outputs = [branch.output for branch in branches]
    if not outputs[0].layout.responses:
        raise ModelError(
            "The model has no observed site to predict. A factor cannot be sampled from. For a design "
            "without responses, give obs= a column of None."
        )
    if any(output.layout.responses.keys() != outputs[0].layout.responses.keys() for output in outputs):
        raise ModelError("The model's branches observe different sites. Give them all the same ones.")
    branch_indices = np.argmax([branch.is_selected for branch in branches], 0)

    def merge_branches(arrays: Sequence[Array | float]) -> np.ndarray:
        if len(arrays) == 1:
            return np.asarray(arrays[0])
        return np.stack(arrays)[branch_indices, np.arange(len(draws.index))]

    def convert_output(output: Array | _Constant) -> np.ndarray:
        if isinstance(output, _Constant):
            return np.broadcast_to(output.array, (len(draws.index), *output.array.shape))
        return np.asarray(output)

    simulation = Simulation({}, {})
    for name, layout in outputs[0].layout.responses.items():
        invalid_count = merge_branches([output.is_invalid[name] for output in outputs]).sum()
        if invalid_count:
            raise ModelError(
                f"Site {name!r} has no valid probabilities in {invalid_count} of {len(draws.index)} draws. "
                "Check the parameters' values or priors, and call the agent with plain numbers to see why."
            )
        layouts = [output.layout.responses[name] for output in outputs]
        all_labels = [label for responses in layouts for label in responses.labels or ()]
        labels, merged_fields = layout.labels and factorize_cells(all_labels)[1], {}
        for field_name in outputs[0].arrays[name]:
            arrays = [convert_output(output.arrays[name][field_name]) for output in outputs]
            if field_name in ("value", "observed"):
                pairs = zip(layouts, arrays, strict=True)
                arrays = [responses.recode_values(array, labels) for responses, array in pairs]
            merged_fields[field_name] = merge_branches(arrays)
        simulation.responses[name] = replace(layout, labels=labels, **merged_fields)
    for name in outputs[0].true_values:
        values = merge_branches([output.true_values[name] for output in outputs])
        simulation.true_values[name] = LabelledValues(values, outputs[0].layout.levels.get(name))
    for name, parameter in branches[0].discrete.items():
        indices = merge_branches([branch.discrete_indices[name] for branch in branches])
        simulation.true_values[name] = LabelledValues(parameter.option_array[indices], parameter.levels)
    return simulation


class _ResampleObserved(SampleHandler):
    """Replaces observations with simulated responses, which the rest of the analysis then uses."""

    def process_site(self, site: Site) -> None:
        if site["infer"].get("is_auxiliary"):
            raise ModelError(
                f"The factor {site['name']!r} cannot be sampled from, so data sets cannot be simulated. "
                "Observe the responses with numpyro.sample(..., obs=...)."
            )
        if site["is_observed"] and "preset" not in site:
            site["value"] = resample_site(site, numpyro.prng_key())


def _simulate_draw(
    run_analysis: Callable[[], object], key: jax.Array, is_fitted: bool, joint: bool
) -> tuple[_SimulatedSites, object]:
    trace = trace_sites(_ResampleObserved(run_analysis) if joint else run_analysis)
    output = _SimulatedSites(_Layout({}, {}), {}, {}, {})
    response_sites = _find_response_sites(trace, is_fitted, joint)
    log_probs = compute_log_likelihood(trace, response_sites)
    for name in response_sites:
        site, log_prob = trace[name], log_probs[name]
        output.layout.responses[name] = Responses.from_site(site)
        value, output.arrays[name] = get_value(site), {}
        _, mask = split_mask(site["fn"])
        if joint and not is_varying(mask) and not np.any(mask):
            raise ModelError(f"Every row of site {name!r} is masked. Leave the mask out for a design.")
        if site["is_observed"] and not joint:
            key, site_key = jax.random.split(key)
            value = resample_site(site, site_key)
            output.arrays[name] = {
                "observed": _broadcast_output(get_value(site), value.shape),
                "log_prob": log_prob,
                "mask": _broadcast_output(get_observation_mask(site), log_prob.shape),
            }
        output.arrays[name]["value"] = value
        output.is_invalid[name] = _has_invalid_rows(site["fn"], value)
    for name, site in trace.items() if joint else ():
        levels = site.get("infer", {}).get("levels")
        if levels:
            output.layout.levels[name] = output.layout.levels[levels.site or name] = levels
        if name not in response_sites and isinstance(site["value"], (jax.Array, np.ndarray, float, int)):
            output.true_values[name] = site["value"]
    return output, log_probs


def _has_invalid_rows(fn: Distribution, simulated_value: jax.Array) -> jax.Array:
    """Return whether some row has no valid probabilities, in which case sampling gives its first label."""
    measure = get_finite_measure(fn) if is_plain_choice(fn) else None
    if measure and not (measure.support.is_traced or measure.error_estimate):
        # Checking the distinct rows costs far less than scoring every row.
        return ~(measure.select_unique_rows().compute_row_probs().sum(-1) > 0).all()
    log_prob = fn.log_prob(simulated_value)
    return (~jnp.isfinite(log_prob) if find_components(fn) else jnp.isnan(log_prob)).any()


def _find_response_sites(trace: dict[str, Site], is_fitted: bool, joint: bool) -> list[str]:
    """Return the sites that the fit does not set or, without a fit, the sites with data or `over` rows."""
    candidates = {
        name: site
        for name, site in trace.items()
        if "encoding" in site and "is_parameter" not in site and not is_imputation_site(name, trace)
    }
    marked_sites = [
        name
        for name, site in candidates.items()
        if (site["is_observed"] and "preset" not in site) or "is_blank" in site or find_rows(site["fn"])
    ]
    return marked_sites if joint or (marked_sites and not is_fitted) else list(candidates)
