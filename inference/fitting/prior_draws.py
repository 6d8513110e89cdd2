"""Independent draws from an analysis's prior, for ArviZ's `prior` group.

A site is omitted if its prior is improper or has no sampler, as is every site that depends on it.
"""

from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to

from .dataflow import find_dependencies
from .density import Density, SiteArrays
from .discrete import Branch, DiscreteParameter
from .programs import compute_program_key, lower_function, prepare_compilation
from .sites import SampleHandler, Site

_BLOCK_SIZE = 250
"""The number of draws in one call, which makes the program independent of the requested number."""


class PriorSampler:
    """Traces the prior of `density`, and compiles it in another thread."""

    def __init__(self, density: Density) -> None:
        self._program = None
        sample_draw = jax.jit(lambda key, marker: _sample_draw(density, key, marker))
        try:
            traced = sample_draw.trace(jax.eval_shape(jax.random.key, 0), np.zeros(()))
        except NotImplementedError, ImportError:
            return  # Within `scan`, a site is sampled before any handler receives it.
        jaxpr = traced.jaxpr.jaxpr
        dependencies = traced.out_tree.unflatten(find_dependencies(jaxpr, [("marker", jaxpr.invars[1])]))
        names = [name for name, sources in dependencies.items() if not sources]

        def sample_block(seed: int) -> SiteArrays:
            keys = jax.random.split(jax.random.key(seed), _BLOCK_SIZE)
            values = jax.lax.map(lambda key: sample_draw(key, np.zeros(())), keys)
            return {name: values[name] for name in names}

        if names:
            lowered = lower_function(sample_block, 0)
            # Optimizing a gamma sampler takes far longer than running it.
            compile_program = prepare_compilation(
                compute_program_key(lowered), lambda: lowered, xla_backend_optimization_level=0
            )
            executor = ThreadPoolExecutor(1)
            self._program = executor.submit(compile_program)
            executor.shutdown(wait=False)

    def sample_values(self, rng: np.random.Generator, shape: tuple[int, int]) -> dict[str, np.ndarray]:
        """Return each site's draws, with the leading dimensions `shape`."""
        if self._program is None:
            return {}
        count, program = shape[0] * shape[1], self._program.result()
        blocks = [program(seed) for seed in rng.integers(2**31, size=-(-count // _BLOCK_SIZE)).tolist()]
        values = jax.tree.map(lambda *arrays: np.concatenate(arrays)[:count], *blocks)
        return {name: draws.reshape(*shape, *draws.shape[1:]) for name, draws in values.items()}


class _AllSitesSampled(BaseException):
    """Stops an analysis after its last result site, so that its likelihood is not traced."""


class _SampleParameters(SampleHandler):
    """Samples the parameters. One that cannot be sampled gets a value that depends on `marker`."""

    def __init__(
        self, density: Density, excluded_names: Container[str], key: jax.Array, marker: jax.Array
    ) -> None:
        super().__init__()
        self.density, self.excluded_names, self.marker = density, excluded_names, marker
        self.key = key
        self.values: SiteArrays = {}

    def _split_key(self) -> jax.Array:
        """Return a new key. `numpyro.prng_key` would repeat in every draw if the analysis seeds itself."""
        self.key, key = jax.random.split(self.key)
        return key

    def process_site(self, site: Site) -> None:
        name, fn = site["name"], site["fn"]
        shape = self.density.parameter_shapes.get(name)
        if shape is None:
            return
        if name in self.excluded_names:
            site["value"] = None
        elif site["value"] is None:
            # Fitting needs only `log_prob`, so `sample` may be missing, untraceable or need another package.
            with suppress(Exception):
                site["value"] = fn.sample(self._split_key(), site["kwargs"]["sample_shape"])
        if site["value"] is None:
            site["value"] = biject_to(fn.support)(jnp.full(shape, self.marker))

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic") and msg["name"] in self.density.result_sites:
            self._record_value(msg["name"], msg["value"])

    def select_indices(self, name: str, parameter: DiscreteParameter, logits: jax.Array) -> jax.Array:
        shape = (len(parameter.levels.labels),) if parameter.levels else ()
        indices = jax.random.categorical(self._split_key(), logits, shape=shape)
        self._record_value(name, indices)
        return indices

    def _record_value(self, name: str, value: jax.Array) -> None:
        self.values[name] = jnp.asarray(value)
        if len(self.values) == len(self.density.result_sites):
            raise _AllSitesSampled


def _sample_draw(density: Density, key: jax.Array, marker: jax.Array) -> SiteArrays:
    excluded_names = density.find_reweighted_parameters()
    site_key, scan_key = jax.random.split(key)

    def sample_branch(branch: Branch) -> SiteArrays:
        handler = _SampleParameters(density, excluded_names, site_key, marker)
        with suppress(_AllSitesSampled), handlers.seed(rng_seed=scan_key), handler:
            density.analysis.run_branch(branch, handler.select_indices)
        return handler.values

    # All branches share `key`, so exactly one of them draws its own discrete values.
    values = sample_branch(density.branches[0])
    for branch in density.branches[1:]:
        branch_values = sample_branch(branch)
        is_selected = jnp.array([branch_values[name] == index for name, index in branch.items()]).all()
        values = {name: jnp.where(is_selected, branch_values[name], value) for name, value in values.items()}
    return values
