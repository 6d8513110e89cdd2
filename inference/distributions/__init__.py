"""`Choice`, its measures, supports and queries, and the semantics of NumPyro's distributions."""
