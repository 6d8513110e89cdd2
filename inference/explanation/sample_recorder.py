"""Records the executions of a sampled call, by drawing the same samples again."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import cast

import numpy as np
import numpyro

from ..display.samples import has_continuous_samples
from ..distributions.choice import Choice
from ..enumeration.calls import ModelCall
from ..enumeration.context import InferenceContext
from ..enumeration.enumerator import ExecutionPolicy
from ..sampling.algorithm import Sampler
from ..sampling.importance import Population
from ..sampling.runner import ParticleRunner
from ..sum_product.log_weights import to_log_weight
from .factor_recorder import FactorRecorder, RecordedExecution, TooManyRejections

_PROBE_SAMPLES = 32


class _SampleRecorder(FactorRecorder):
    def record_executions(
        self, call: ModelCall, context: InferenceContext, policy: ExecutionPolicy
    ) -> list[RecordedExecution]:
        sampler, runner = cast(Sampler, call.algorithm), ParticleRunner(call, context, policy)
        records, total_count = [], 0.0
        for item in Population(sampler.sample_count, sampler.seed).iterate_outcomes(runner):
            total_count += np.sum(item.sample_count)
            if item.outcome.template is not None or item.outcome.columns:
                log_counts = to_log_weight(
                    context.graph.make_constant(np.log(item.sample_count), runner.axes)
                )
                records += [replace(self.record, axes=runner.axes, prior=[*self.record.prior, log_counts])]
        return [replace(record, prior=[*record.prior, -math.log(total_count)]) for record in records]


def record_samples(call: ModelCall, result: Choice, context: InferenceContext) -> FactorRecorder:
    """Record `call`. The states of Markov chains have no weights, so only their values are recorded."""
    sampler, recorder = cast(Sampler, call.algorithm), None
    if sampler.method == "mcmc":
        probe = replace(call, algorithm=replace(sampler, sample_count=_PROBE_SAMPLES))
        recorder = _SampleRecorder(probe, context, prunes=True)
        value_call = ModelCall(lambda: numpyro.sample("value", result), (), {}, sampler)
        recorder.executions, recorder.has_factors = (
            FactorRecorder(value_call, context, prunes=True).executions,
            False,
        )
    else:
        with suppress(TooManyRejections, Exception):
            recorder = _SampleRecorder(call, context, prunes=False)
        context.fallback.discard_requests()
    recorder = recorder or _SampleRecorder(call, context, prunes=True)
    has_draws = has_continuous_samples(result)
    recorder.executions = [replace(record, has_continuous_draws=has_draws) for record in recorder.executions]
    return recorder
