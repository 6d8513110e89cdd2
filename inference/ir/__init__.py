"""The intermediate representation: a graph of array operations over named axes, and its JAX tracer."""
