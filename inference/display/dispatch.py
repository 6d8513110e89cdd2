"""The entry points to which `Choice` delegates. Each selects the code for finite or piecewise measures.

Imports are lazy: tables must not load Matplotlib, and finite measures must not load `integration`.
"""

from itertools import compress
from typing import TYPE_CHECKING

from ..distributions.choice import Choice, get_field_name, get_finite_measure, get_measure, has_finite_support
from ..distributions.marginals import get_field_names
from . import frames, text

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def convert_to_frame(choice: Choice) -> pd.DataFrame:
    if has_finite_support(choice):
        return frames.convert_finite_to_frame(get_finite_measure(choice))
    from .piecewise import convert_piecewise_to_frame

    return convert_piecewise_to_frame(choice)


def convert_to_xarray(choice: Choice) -> xr.DataArray:
    return frames.convert_finite_to_xarray(get_finite_measure(choice))


def _is_approximate(choice: Choice) -> bool:
    estimate = get_measure(choice).error_estimate
    return bool(estimate and estimate.approximation) and not frames.is_traced_measure(get_measure(choice))


def plot_choice(choice: Choice, ax: Axes | None) -> Axes:
    if _is_approximate(choice):
        from .curves import plot_continuous_choice
        from .samples import has_continuous_samples

        if has_continuous_samples(choice):
            return plot_continuous_choice(choice, ax)
    if has_finite_support(choice):
        from .plots import plot_finite_measure

        return plot_finite_measure(get_finite_measure(choice), get_field_name(choice), ax)
    from .curves import plot_continuous_choice

    return plot_continuous_choice(choice, ax)


def plot_marginals(choice: Choice) -> Figure:
    from .plots import create_panels

    measure = get_measure(choice)
    templates = measure.iterate_templates()
    if has_finite_support(choice) and not frames.is_traced_measure(measure):
        # An impossible value may have other fields.
        templates = compress(choice.values, choice.probs.reshape(-1, len(choice.values)).any(0).tolist())
    marginals = [*map(choice.marginal, get_field_names(templates))] or [choice]
    if _is_approximate(choice):
        from .samples import split_elements

        marginals = [element for marginal in marginals for element in split_elements(marginal)]
    figure, panels = create_panels(len(marginals))
    for marginal, panel in zip(marginals, panels, strict=True):
        legend = plot_choice(marginal, panel).get_legend()
        if legend and panel is not panels[-1]:
            legend.remove()
    return figure


def format_text(choice: Choice) -> str:
    return text.format_summary_text(_summarize_choice(choice))


def format_html(choice: Choice) -> str | None:
    return text.format_summary_html(_summarize_choice(choice))


def _summarize_choice(choice: Choice) -> text.Summary | None:
    if not _is_approximate(choice):
        return _summarize_measure(choice)
    from .samples import describe_sampling_error, has_continuous_samples, summarize_samples

    summary = summarize_samples(choice) if has_continuous_samples(choice) else _summarize_measure(choice)
    return summary and summary._replace(note=f"{describe_sampling_error(choice)} {summary.note}".strip())


def _summarize_measure(choice: Choice) -> text.Summary | None:
    if has_finite_support(choice):
        return text.summarize_finite_measure(get_finite_measure(choice))
    from .piecewise import summarize_piecewise_choice

    return summarize_piecewise_choice(choice)
