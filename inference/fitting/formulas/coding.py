"""The coding of a formula's variables, which a fit stores as JSON in the attributes of its posterior."""

import json
import re
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple, TypedDict, cast

from numpyro.primitives import Messenger, apply_stack

from ..levels import to_netcdf_name
from ..sites import Analysis

_ATTRIBUTE_PREFIX = "coding_of_"


class VariableCoding(TypedDict, total=False):
    """A factor has `levels`, as text. A number has `center` and `scale`."""

    levels: list[str]
    center: float
    scale: float


class StoredCoding(NamedTuple):
    attribute_name: str
    variables: dict[str, VariableCoding]
    """Empty, unless the analysis runs under `reuse_coding`."""
    is_missing: bool
    """Whether the predictor's parameters come from draws that do not store their coding."""


def load_coding(name: str) -> StoredCoding:
    """Return the coding of the predictor `name`, after any `scope`. `trace` gets no name."""

    def read_attribute(
        attributes: Mapping[Hashable, str] | None = None, fitted_sites: Collection[str] = ()
    ) -> StoredCoding:
        name = to_netcdf_name(message.pop("name"))
        text = (attributes or {}).get(_ATTRIBUTE_PREFIX + name)
        is_fitted = any(
            re.fullmatch(f"{re.escape(name)}_(coefficients|.+_sd)", site) for site in fitted_sites
        )
        return StoredCoding(_ATTRIBUTE_PREFIX + name, json.loads(text or "{}"), is_fitted and text is None)

    message = {"type": "coding", "name": name, "fn": read_attribute, "args": (), "kwargs": {}, "value": None}
    return apply_stack(message)["value"]


class _ReuseCoding(Messenger):
    def __init__(self, model: Analysis, **stored: object) -> None:
        super().__init__(model)
        self.stored = stored

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "coding":
            msg["kwargs"].update(self.stored)


def reuse_coding(
    model: Analysis, attributes: Mapping[Hashable, str], fitted_sites: Collection[str] = ()
) -> Analysis:
    """Return `model`, with its formulas coded as in the posterior that has these `attributes`.

    A formula with parameters among `fitted_sites` may not infer its coding from the data.
    """
    if fitted_sites or any(str(name).startswith(_ATTRIBUTE_PREFIX) for name in attributes):
        return cast(Analysis, _ReuseCoding(model, attributes=attributes, fitted_sites=fitted_sites))
    return model
