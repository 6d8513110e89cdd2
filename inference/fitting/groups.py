"""`per`: a parameter for each participant, item or other label."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger, apply_stack

from ..diagnostics.errors import ModelError, abbreviate_value
from ..distributions.choice import Choice, get_finite_measure, is_plain_choice, wrap_measure
from ..distributions.columns import ColumnOrigin, LatentColumn, convert_to_column, resolve_column_origin
from ..distributions.measure import build_measure
from ..distributions.sites import convert_to_choice
from ..distributions.support import Support, match_values
from ..distributions.values import is_varying
from ..ir.ops import Array
from .levels import Levels, combine_columns, factorize_labels
from .sites import GroupedParameter


class NewLabelsError(ModelError):
    """A second column has labels that the first lacks, so the analysis must run again with all `labels`."""

    def __init__(self, name: str, parameter: GroupedParameter, labels: list[object]) -> None:
        super().__init__(
            f"The second column given to per() for {name!r} has labels that the first lacks. Use fit(), or "
            f"begin with per(pd.concat([first, second]), {name!r}, prior)."
        )
        self.parameter, self.labels = parameter, labels


def per(column: object, name: str, prior: Distribution | None = None) -> jax.Array:
    """Sample one parameter for each distinct label in a column, and return each row's value.

    Args:
        column: A label for each row. Several columns give a parameter for each combination that occurs.
        name: The site's name. To use the parameter in another table too, call `per` again with this name.
        prior: The prior of each label's parameter. A second call may omit it.

    Returns:
        An array with an element for each row. With a finite prior, the parameter is summed out, and the
        result may only be a column of `over`.

    >>> with numpyro.handlers.substitute(data={"alpha": jnp.array([1.0, 2.0])}):
    ...     print(per(["bo", "al", "bo"], "alpha", numpyro.distributions.HalfNormal(5)))
    [2. 1. 2.]
    """
    description = f"The column given to per() for {name!r}"
    column, column_names = combine_columns(description, column)
    parameter = _get_parameter(name)
    codes, levels = factorize_labels(description, column, parameter.labels)
    if prior is not None and prior.batch_shape[:1] == codes.shape != (1,):
        raise ModelError(
            f"The prior of {name!r} has a value for each row, but per() needs one prior for all labels. For "
            'participants within groups, add the parts up, as in per(group, "mean", Normal()) + spread * '
            'per(participant, "offset", Normal()). For probabilities that differ by group, call per() on '
            "each group's rows, under its own name. For a vector for each label, write .to_event(1)."
        )
    if prior is not None and prior.has_enumerate_support:
        prior = convert_finite_prior(name, prior)
    if parameter.prior is None:
        parameter.labels, parameter.prior = levels.labels, prior
        parameter.values = _sample_values(name, parameter, levels._replace(site=name, columns=column_names))
    elif len(levels.labels) > len(parameter.labels):
        raise NewLabelsError(name, parameter, levels.labels)
    elif prior is not None:
        _check_same_prior(name, parameter, prior)
    parameter.row_codes.append(codes)
    origin = ColumnOrigin(levels.name or f"{name}_label", column, codes)
    row_values = parameter.values[codes] if parameter.values.ndim else parameter.values
    if is_plain_choice(parameter.prior):
        return cast(jax.Array, LatentColumn(name, parameter.prior.values, row_values, origin))
    resolve_column_origin(row_values, origin)
    return cast(jax.Array, row_values)


def _get_parameter(name: str) -> GroupedParameter:
    """Return the state that `encode_labels` holds for `name`, after any `scope`. `trace` gets no name."""

    def create_parameter() -> GroupedParameter:
        del message["name"]
        return GroupedParameter()

    message = {"type": "per", "name": name, "fn": create_parameter, "args": (), "kwargs": {}, "value": None}
    return apply_stack(message)["value"]


def convert_finite_prior(name: str, prior: Distribution) -> Choice:
    """Return the prior of the discrete parameter `name` as a `Choice`."""
    if not prior.shape():
        choice = prior if isinstance(prior, Choice) else tabulate_distribution(name, prior)
        if not get_finite_measure(choice).support.is_traced:
            return choice
    raise ModelError(
        f"The discrete parameter {name!r} needs one prior, without a batch shape, over values that are not "
        "fitted themselves. Choose among labels, and look up what they stand for in the agent."
    )


def tabulate_distribution(name: str, distribution: Distribution) -> Choice:
    return wrap_measure(build_measure(lambda: get_finite_measure(convert_to_choice(name, distribution))))


class _AnyPlate:
    def __contains__(self, plate_name: object) -> bool:
        return True


class AttachLevels(Messenger):
    """Attaches `levels` to a sample or deterministic site, and to its replacements from `handlers.reparam`.

    It also prevents plates from broadcasting these sites, or the Jacobian factor that NumPyro adds for them.
    """

    def __init__(self, levels: Levels, parameter: GroupedParameter | None = None) -> None:
        super().__init__()
        self.levels, self.parameter = levels, parameter

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "deterministic":
            msg["infer"] = {"levels": self.levels}
        elif msg["type"] == "sample":
            dimensions = [levels.dimension_name for levels in (self.levels, *self.levels.inner_axes)]
            dimensions += [
                f"{msg['name']}_dim_{axis}" for axis in range(len(dimensions), msg["fn"].event_dim)
            ]
            msg["infer"].update(block_plates=_AnyPlate(), levels=self.levels, event_dims=dimensions)
            if self.parameter:
                msg["grouped_parameter"] = self.parameter


def _sample_values(name: str, parameter: GroupedParameter, levels: Levels) -> Array:
    """Return each label's value, or for a finite prior its index in the support."""
    prior, label_count = parameter.prior, len(levels.labels)
    if prior is None:
        raise ModelError(
            f"per() needs a prior for {name!r}. Only a second call may leave it out, and only within fit(), "
            "encode_labels() and the like."
        )
    with AttachLevels(levels, parameter):
        values = numpyro.sample(name, prior.expand_by((label_count,)).to_event())
    if isinstance(values, LatentColumn):
        return cast(Array, values.indices)
    if isinstance(prior, Choice):
        values = _find_support_indices(name, get_finite_measure(prior).support, values)
    values = jnp.asarray(values)
    if values.shape[:1] != (label_count,):
        raise ModelError(
            f"Site {name!r} was given values of shape {values.shape}, but its column has {label_count} "
            "labels. Call per() outside any mask; for other data than were fitted, use predictions()."
        )
    return values


def _find_support_indices(name: str, support: Support, column: object) -> Array:
    values = convert_to_column(name, column)
    if is_varying(values):
        return match_values(support, values).argmax(-1) if support.is_numeric else values
    if values.dtype != object and not support.is_numeric:
        return values  # `values` are already support indices.
    _, indices = support.find_indices(values)
    if (indices < 0).any():
        raise ModelError(f"Site {name!r} has a value that is not among {abbreviate_value(support.values)}.")
    return indices


def _check_same_prior(name: str, parameter: GroupedParameter, prior: Distribution) -> None:
    first_leaves, first_treedef = jax.tree.flatten(parameter.prior)
    leaves, treedef = jax.tree.flatten(prior)
    pairs = [pair for pair in zip(first_leaves, leaves, strict=False) if pair[0] is not pair[1]]
    concrete_pairs = [pair for pair in pairs if not any(map(is_varying, pair))]
    parameter.has_unchecked_prior |= len(concrete_pairs) < len(pairs)
    if treedef != first_treedef or not all(np.array_equal(*pair) for pair in concrete_pairs):
        raise ModelError(
            f"per() was given two different priors for {name!r}. For one parameter in two tables, leave out "
            "the second prior. For two parameters, use two names."
        )
