"""Receives the messages of NumPyro's primitives within an execution, and scores observed sites."""

from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, cast

import jax.numpy as jnp
import numpy as np
import numpyro
from jax.typing import ArrayLike
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from ..diagnostics.errors import ModelError
from ..distributions.callbacks import enter_model
from ..distributions.choice import get_finite_measure, wrap_measure
from ..distributions.columns import convert_to_array
from ..distributions.finite_measure import FiniteMeasure
from ..distributions.likelihoods import compute_log_likelihood, convert_to_numeric
from ..distributions.sites import convert_to_choice
from ..distributions.values import is_varying
from ..ir.graph import get_current_graph
from ..ir.user_code import running_code
from .execution import Site
from .sites import sample_latent_site

if TYPE_CHECKING:
    from .enumerator import Enumerator


class SiteInterceptor(Messenger):
    """Makes an enumerator the innermost call, and hides its sites from the handlers of its callers."""

    def __init__(self, enumerator: "Enumerator") -> None:
        self.enumerator = enumerator
        context, self._model_scope = enumerator.context, None
        if not context.call_stack:
            self._model_scope = enter_model(lambda: context.state.environment.summary.type_test)

    def __enter__(self) -> None:
        if self._model_scope:
            self._model_scope.__enter__()
        self.enumerator.context.call_stack.append(self.enumerator)
        super().__enter__()

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.enumerator.graph.level = self.enumerator.level
        self.enumerator.context.call_stack.pop()
        if self._model_scope:
            self._model_scope.__exit__(None, None, None)
        super().__exit__(exc_type, exc_value, traceback)

    def process_message(self, msg: dict[str, Any]) -> None:
        enumerator = self.enumerator
        execution = enumerator.execution
        msg["stop"] = True
        if msg["type"] != "sample":
            if msg["type"] == "deterministic":
                name = execution.create_site_name() if msg["name"] is None else msg["name"]
                for notify in execution.observers.on_deterministic:
                    notify(name, msg["value"], execution)
            return
        name, site_counts = msg["name"], execution.site_counts
        if name is None:
            name = execution.create_site_name()
        elif name in site_counts:
            raise ModelError(
                f"The site name {name!r} is used twice in one execution. Give each site its own name, such "
                f"as f'{name}_{{i}}' in a loop, or pass None for an unnamed site."
            )
        else:
            site_counts[name] = 1
        if get_current_graph() is not execution.graph:
            raise ModelError(
                f"Site {name!r} is inside a JAX transformation or control flow, where it cannot be "
                "enumerated. Use Python's own `if` and `for` in a model, and apply jit or vmap to the "
                "whole model."
            )
        if enumerator.hidden_site_check:
            enumerator.hidden_site_check.observe_site(name)
        site = Site(name, msg["fn"], msg["scale"], msg["value"])
        was_user, running_code.is_user = running_code.is_user, False
        try:
            if site.observed_value is not None:
                execution.observed_site = site
                log_likelihood = compute_log_likelihood(name, site.distribution, site.observed_value)
                execution.add_log_factor(name, log_likelihood, site.scale)
                execution.observed_site = None
                if execution.graph.error_mask_message:
                    execution.add_error_masks(name, site.observed_value)
                return
            if msg["kwargs"]["sample_shape"]:
                site.distribution = site.distribution.expand_by(msg["kwargs"]["sample_shape"])
            msg["value"] = sample_latent_site(site, execution)
            if execution.observers.on_site:
                for notify in execution.observers.on_site:
                    notify(site, msg["value"], execution)
        finally:
            running_code.is_user = was_user


def sample_with_obs_mask(
    name: str | None, fn: Distribution, obs: ArrayLike, obs_mask: ArrayLike, **sample_kwargs: object
) -> object:
    """Replace NumPyro's `obs_mask=`, which cannot hold labels and counts each option of an observed row."""
    is_observed = convert_to_array(obs_mask) if np.ndim(obs_mask) else obs_mask
    sample: Callable[..., object] = partial(numpyro.sample, **sample_kwargs)
    observed_name, latent_name = (name and f"{name}_{suffix}" for suffix in ("observed", "unobserved"))
    record = partial(cast("Callable[..., object]", numpyro.deterministic), name)
    with numpyro.handlers.mask(mask=is_observed):
        sample(observed_name, fn, obs=obs)
    if not is_varying(is_observed) and np.all(is_observed):
        return record(obs)
    measure = get_finite_measure(convert_to_choice(name or "(unnamed)", fn))
    # An observed row gets one arbitrary option, so that it does not multiply the executions.
    first_only = np.where(np.arange(measure.support.size) == 0, 0, -np.inf)
    log_probs = jnp.where(jnp.asarray(is_observed)[..., None], first_only, measure.compute_log_probs())
    imputed = sample(latent_name, wrap_measure(FiniteMeasure(measure.support, log_probs)))
    if not np.ndim(is_observed):
        return record(obs if is_observed else imputed)
    obs = convert_to_array(obs) if np.ndim(obs) else obs
    if measure.support.array is None:
        return record(np.where(is_observed, obs, imputed))
    merged = jnp.where(is_observed, convert_to_numeric(obs), imputed)
    return record(merged.astype(jnp.result_type(imputed)))
