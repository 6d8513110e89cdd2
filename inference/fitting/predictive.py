"""Posterior predictions: tidy tables by draw, data for ArviZ's plots, and a comparison by condition."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

import jax
import numpy as np
import numpyro
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from scipy import stats

from ..diagnostics.errors import ModelError
from ..display.frames import create_label_series
from ..distributions.alignment import align_to_index, check_row_order
from ..distributions.choice import Choice
from ..distributions.columns import convert_to_column, factorize_cells, get_row_labels
from .draws import Draws, Posterior
from .figures import plot_comparison
from .levels import serialize_label, to_netcdf_labels, to_netcdf_name
from .responses import Responses
from .simulation import Simulation, compute_log_likelihood, map_over_draws, simulate_responses
from .sites import Analysis, Site

type Columns = pd.DataFrame | pd.Series | np.ndarray | Sequence[object]


def predictions(
    model: Analysis,
    posterior: Posterior,
    /,
    *args: object,
    draws: int | None = 200,
    seed: int = 0,
    **kwargs: object,
) -> pd.DataFrame:
    """Simulate responses, as labels, and score any observed ones.

    Args:
        model: The analysis.
        posterior: A fit, a dict of NumPyro's draws or of known values, or None. Parameters that it lacks are
            drawn from the prior.
        *args: Passed to `model`. They may be new data, or a design whose responses are all None.
        draws: The number of draws, or None for all of a fit's.
        seed: The random seed.
        **kwargs: Passed to `model`.

    Returns:
        A row for each draw, site and trial, with the columns `chain`, `draw`, `site`, `row` and `value`, and
        `count` for counts. For observed sites, `observed` has the data and `log_prob` their log-probability.

    >>> def coin(sides):
    ...     p = numpyro.sample("p", numpyro.distributions.Uniform())
    ...     numpyro.sample("side", Choice(["heads", "tails"], [p, 1 - p]), obs=sides)
    >>> predictions(coin, {"p": 1.0}, [None] * 3, draws=1)["value"].tolist()
    ['heads', 'heads', 'heads']
    """
    selected_draws = Draws(posterior, draws)
    responses, _ = simulate_responses(model, args, kwargs, selected_draws, seed)
    tables = [_create_table(name, site, selected_draws.index) for name, site in responses.items()]
    return pd.concat(tables, ignore_index=True)


def _create_table(name: str, site: Responses, draw_index: pd.DataFrame) -> pd.DataFrame:
    draw_count, size = len(draw_index), site.value[0].size
    event_size = site.value.shape[-1] if site.is_counts else 1
    if site.log_prob is not None:
        event_size = size // site.log_prob[0].size
    row_count = size // event_size
    shape = draw_count, row_count, event_size
    _, row, element = np.indices(shape, sparse=True)
    labels = None if site.labels is None else create_label_series(site.labels)

    def create_column(cells: np.ndarray, labels: pd.Series | None = None) -> pd.Series:
        """Return `cells`, or the `labels` that they index, broadcast to `shape` and flattened."""
        cells = np.broadcast_to(cells, shape)
        # Cells that every draw shares are decoded once. The repeats of text also share their memory.
        is_repeated = cells.strides[0] == 0 and size > draw_count
        cells = cells[0] if is_repeated else cells
        if labels is None:
            column = pd.Series(cells.flatten(), copy=False)
        else:
            # Unlike an object array, this keeps the dtype, which pandas would infer again from every cell.
            column = pd.Series(labels.array.take(cells.ravel()), dtype=labels.dtype, copy=False)
        return pd.concat([column] * draw_count, ignore_index=True) if is_repeated else column

    def decode_cells(cells: np.ndarray) -> pd.Series:
        return create_column(cells.reshape(shape), None if site.is_counts else labels)

    columns = {dim: create_column(indices.to_numpy()[:, None, None]) for dim, indices in draw_index.items()}
    columns["site"] = create_column(np.zeros((), int), pd.Series([name]))
    columns["row"] = create_column(row, create_label_series(list(get_row_labels(site.index, row_count))))
    if site.is_counts and labels is not None:
        columns["value"] = create_column(element, labels)
    columns["count" if site.is_counts else "value"] = decode_cells(site.value)
    if site.observed is not None and site.log_prob is not None and site.mask is not None:
        columns["observed"] = decode_cells(site.observed)
        # A row of counts has one log-probability, which is reported with its first value.
        log_prob = np.where(element == 0, site.log_prob.reshape(draw_count, -1, 1), 0.0)
        columns["log_prob"] = pd.Series(log_prob.ravel(), copy=False)
        if not site.mask.all():
            mask = create_column(site.mask.reshape(draw_count, -1, 1))
            columns |= {name: columns[name].where(mask) for name in ("observed", "log_prob")}
    return pd.DataFrame(columns, copy=False)


def inner_posterior(
    model: Callable[..., Choice],
    posterior: Posterior,
    /,
    *args: object,
    draws: int | None = 200,
    seed: int = 0,
    **kwargs: object,
) -> pd.DataFrame:
    """Tabulate, for each draw, the `Choice` that an analysis returns, such as a listener's threshold.

    Args:
        model: An analysis that returns a `Choice`.
        posterior: A fit, a dict of known values, or None. Parameters that it lacks are drawn from the prior.
        *args: Passed to `model`.
        draws: The number of draws, or None for all of a fit's.
        seed: The random seed.
        **kwargs: Passed to `model`.

    Returns:
        The columns `chain` and `draw`, followed by those of `Choice.to_frame`.

    >>> def coin():
    ...     p = numpyro.sample("p", numpyro.distributions.Uniform())
    ...     return Choice(["heads", "tails"], [p, 1 - p])
    >>> inner_posterior(coin, {"p": 0.5}, draws=1)["probability"].tolist()
    [0.5, 0.5]
    """

    def run_draw(run_analysis: Callable[[], object], _key: jax.Array) -> tuple[Choice, object]:
        with numpyro.handlers.trace() as trace:
            choice = run_analysis()
        if not isinstance(choice, Choice):
            raise ModelError("inner_posterior() needs a model that returns a Choice, such as a marginal.")
        return choice, compute_log_likelihood(cast(dict[str, Site], trace))

    selected_draws, tables = Draws(posterior, draws), []
    for branch in map_over_draws(run_draw, partial(model, *args, **kwargs), selected_draws, seed):
        table = branch.output.to_frame()
        table = table.set_index(table.columns[0])
        tables.append(table[branch.is_selected[table.index]])
    table = pd.concat(tables).sort_index(kind="stable")
    draw_columns = selected_draws.index.iloc[table.index]
    return pd.concat([draw_columns.reset_index(drop=True), table.reset_index(drop=True)], axis=1)


def add_predictions(
    model: Analysis, posterior: xr.DataTree, /, *args: object, seed: int = 0, **kwargs: object
) -> xr.DataTree:
    """Add a `posterior_predictive` group to a fit, for ArviZ's predictive plots.

    ArviZ plots only numbers, so labels become indices into `attrs["labels"]`, in `observed_data` too.

    Args:
        model: The analysis, which is called with `args` and `kwargs`.
        posterior: The result of `fit`, which is modified in place.
        seed: Determines the simulated responses.

    Returns:
        `posterior`, with the new group.
    """
    if "posterior" not in (posterior or ()) or not {"chain", "draw"} <= {*posterior["posterior"].dims}:
        raise ModelError("add_predictions() needs the whole result of fit(), with its chains and draws.")
    sample_coords = {dim: posterior["posterior"][dim].to_numpy() for dim in ("chain", "draw")}
    log_likelihood = posterior["log_likelihood"] if "log_likelihood" in posterior else {}
    simulation = simulate_responses(model, args, kwargs, Draws(posterior, None), seed)
    predicted, observed, coords = {}, {}, {}
    for site_name, site in _select_observed_sites(simulation).items():
        rows, name = _select_unmasked_rows(site), to_netcdf_name(site_name)
        dims = [f"{name}_row", f"{name}_value"][: rows.observed.ndim]
        row_labels = to_netcdf_labels(get_row_labels(site.index, len(rows.mask))[rows.mask])
        if name in log_likelihood:
            trial_dim = str(log_likelihood[name].dims[-1])
            dims[0] = trial_dim if np.array_equal(log_likelihood[name][trial_dim], row_labels) else dims[0]
        coords[dims[0]], attrs = row_labels, {}
        simulated = rows.simulated.reshape(*map(len, sample_coords.values()), *rows.observed.shape)
        if site.is_counts:
            coords[dims[1]] = to_netcdf_labels(site.labels)
        elif site.labels:
            attrs["labels"], simulated = [*map(serialize_label, site.labels)], simulated.astype(np.int32)
        predicted[name] = [*sample_coords, *dims], simulated, attrs
        observed[name] = dims, rows.observed, attrs
    posterior["posterior_predictive"] = xr.Dataset(predicted, sample_coords | coords)
    posterior["observed_data"] = xr.Dataset(observed, coords)
    return posterior


def plot_predictions(
    model: Analysis,
    posterior: Posterior,
    /,
    *args: object,
    by: Columns | None = None,
    site: str | None = None,
    ax: Axes | None = None,
    interval: float = 0.95,
    draws: int | None = 400,
    seed: int = 0,
    **kwargs: object,
) -> pd.DataFrame:
    """Plot predictions against responses, with a point for each condition and label.

    Labels are compared by their proportions, and numbers by their means.

    Args:
        model: The analysis, which is called with `args` and `kwargs`.
        posterior: A fit, a dict of known values, or None for the prior.
        by: The columns that define a condition, or their names in the model's DataFrame. By default, a row.
        site: The observed site to plot, if there are several.
        ax: The axes to draw on. By default, a new figure's.
        interval: The probability within each error bar.
        draws: The number of draws to simulate from, or None for all.
        seed: Determines the simulated responses.

    Returns:
        The table of the plotted points. Its `attrs["r2"]` is their r².

    >>> def coin(sides):
    ...     p = numpyro.sample("p", numpyro.distributions.Uniform())
    ...     numpyro.sample("side", Choice(["heads", "tails"], [p, 1 - p]), obs=sides)
    >>> table = plot_predictions(coin, {"p": 1.0}, ["heads", "tails"], by=["toss", "toss"])
    >>> table[["value", "people", "model"]].to_dict("records")
    [{'value': 'heads', 'people': 0.5, 'model': 1.0}]
    """
    if not 0 < interval < 1:
        raise ModelError(f"interval must be between 0 and 1, such as 0.95, not {interval!r}.")
    sites = _select_observed_sites(simulate_responses(model, args, kwargs, Draws(posterior, draws), seed))
    name = site or next(iter(sites))
    if name not in sites or (site is None and len(sites) > 1):
        raise ModelError(f"The model observes {', '.join(map(repr, sites))}. Name one of them with site=.")
    responses, rows = sites[name], _select_unmasked_rows(sites[name])
    if rows.observed.ndim > 1 and not responses.is_counts:
        raise ModelError(f"Each response at site {name!r} is an array. Summarize predictions() yourself.")
    tables = [argument for argument in (*args, *kwargs.values()) if isinstance(argument, pd.DataFrame)]
    conditions = _resolve_conditions(by, tables, responses, len(rows.mask)).loc[rows.mask]
    table = _summarize_conditions(conditions, responses, rows, interval)
    table.attrs["r2"] = plot_comparison(table, ax)
    return table


def _select_observed_sites(simulation: Simulation) -> dict[str, Responses]:
    sites = {name: site for name, site in simulation.responses.items() if site.observed is not None}
    if not sites:
        raise ModelError("The model was given no responses to compare with. Pass it the data after the fit.")
    return sites


class _UnmaskedRows(NamedTuple):
    simulated: np.ndarray
    """The simulated responses, with a leading axis for the draws."""
    observed: np.ndarray
    mask: np.ndarray
    """Whether each of the site's rows is included."""


def _select_unmasked_rows(site: Responses) -> _UnmaskedRows:
    assert site.mask is not None and site.observed is not None
    mask = site.mask[0].ravel()
    shape = (len(mask), -1) if site.value.size > site.mask.size or site.is_counts else (-1,)
    arrays = site.value.reshape(len(site.value), *shape)[:, mask], site.observed[0].reshape(shape)[mask]
    simulated, observed = (array.astype(int) if array.dtype == bool else array for array in arrays)
    return _UnmaskedRows(simulated, observed, mask)


def _summarize_conditions(
    conditions: pd.DataFrame, site: Responses, rows: _UnmaskedRows, interval: float
) -> pd.DataFrame:
    codes, unique_rows = factorize_cells(conditions.itertuples(index=False, name=None))

    def sum_by_condition(values: np.ndarray) -> np.ndarray:
        """Return an array of shape (condition, label), with one column if there are no labels."""
        if site.labels and not site.is_counts:
            width = len(site.labels)
            return np.bincount(codes * width + values, minlength=len(unique_rows) * width).reshape(-1, width)
        return np.stack([np.bincount(codes, column) for column in values.reshape(len(values), -1).T], -1)

    observed, simulated = sum_by_condition(rows.observed), np.array([*map(sum_by_condition, rows.simulated)])
    counts = observed.sum(1, keepdims=True) if site.labels else np.bincount(codes)[:, None]
    with np.errstate(all="ignore"):
        observed, simulated = observed / counts, simulated / counts
        if site.labels or np.isin(rows.simulated, [0, 1]).all():
            center, radius = _compute_wilson_interval(observed, counts, interval)
        else:
            variance = sum_by_condition((rows.observed - observed[codes, 0]) ** 2) / counts / (counts - 1)
            center, radius = observed, stats.t.ppf((1 + interval) / 2, counts - 1) * np.sqrt(variance)
    lower, upper = np.quantile(simulated, [(1 - interval) / 2, (1 + interval) / 2], 0)
    # A response that cannot occur, or that is the complement of the only other one, would inflate r².
    is_shown = (counts > 0) & ((observed > 0) | simulated.any(0) | (not site.labels))
    shown_labels = np.flatnonzero(is_shown.any(0))
    if len(shown_labels) == 2:
        is_shown[:, shown_labels[1]] = False
    condition_indices, label_indices = np.nonzero(is_shown)
    columns = {"value": create_label_series(site.labels).to_numpy()[label_indices]} if site.labels else {}
    columns["n"] = counts[condition_indices, 0].astype(int)
    statistics = {"people": observed, "people_lower": center - radius, "people_upper": center + radius}
    statistics |= {"model": simulated.mean(0), "model_lower": lower, "model_upper": upper}
    columns |= {name: statistic[is_shown] for name, statistic in statistics.items()}
    _, first_rows = np.unique(codes, return_index=True)
    table = conditions.iloc[first_rows[condition_indices]].reset_index(drop=True)
    return table.rename(columns={name: f"given_{name}" for name in columns}).assign(**columns)


def _compute_wilson_interval(
    proportion: np.ndarray, count: np.ndarray, interval: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the interval's center and radius."""
    shrinkage = stats.norm.ppf((1 + interval) / 2) ** 2 / count
    radius = np.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4)
    return (proportion + shrinkage / 2) / (1 + shrinkage), radius / (1 + shrinkage)


def _resolve_conditions(
    by: Columns | None, tables: list[pd.DataFrame], site: Responses, count: int
) -> pd.DataFrame:
    """Return a row of labels for each of `count` responses. `tables` are the model's DataFrame arguments."""
    index = site.index
    if by is None:
        return pd.DataFrame({"row": create_label_series(list(get_row_labels(index, count)))})
    names = [by] if isinstance(by, str) else by
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        tables = [table for table in tables if {*names} <= {*table.columns}]
        tables = [table for table in tables if table.index.equals(index)] or tables
        if tables:
            by = tables[0].loc[index, names] if _contains_rows(tables[0], index) else tables[0][names]
        elif len(names) != count:
            raise ModelError(f"No table given to the model has the columns {names}. Pass the columns as by=.")
    is_labelled = isinstance(by, (pd.DataFrame, pd.Series))
    if not isinstance(by, (pd.DataFrame, pd.Series)):
        by = create_label_series(list(by)).rename("condition").set_axis(get_row_labels(index, len(by)))
    sources = [table for table in tables if _contains_rows(table, index) and by.index.isin(table.index).all()]
    if sources and all(site.is_reordered(table.loc[index], table) for table in sources):
        raise ModelError(
            "The model puts its rows in another order and resets their index, as merge() and reset_index() "
            "do, so by cannot be aligned with them. Prepare the table before you pass it to the model."
        )
    columns = cast("pd.DataFrame | pd.Series", by)
    if len(columns) > count and _contains_rows(columns, index):
        columns = columns.loc[index]
    if len(columns) != count:
        raise ModelError(f"by has {len(columns)} rows, but there are {count} responses. Give one for each.")
    if is_labelled:
        check_row_order("by", columns, site.tables)
    conditions = pd.DataFrame(align_to_index("by", columns, index, {}) if is_labelled else columns)
    for name, cells in conditions.items():
        convert_to_column(f"The column {name!r} of by", cells)
    return conditions


def _contains_rows(table: pd.DataFrame | pd.Series, index: pd.Index | None) -> bool:
    return index is not None and table.index.is_unique and bool(index.isin(table.index).all())
