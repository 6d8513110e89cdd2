"""Models that are too large to enumerate or integrate, and that `@infer(samples=...)` approximates."""
