"""Continuous and unbounded sites: quadrature, and measures with infinite support."""
