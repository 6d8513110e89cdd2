"""The extremes of `Tuning`, under which small models exercise the code for large ones, and the reverse."""

from dataclasses import fields

from gricean.inference.options import Tuning


def make_uniform_tuning(threshold):
    return Tuning(**{field.name: threshold for field in fields(Tuning)})


TUNINGS = {"default": Tuning(), "all_small": make_uniform_tuning(2**40), "all_large": make_uniform_tuning(4)}
