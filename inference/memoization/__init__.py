"""Discovery and restoration of the state that a model can reach, and cache keys of memoized calls."""
