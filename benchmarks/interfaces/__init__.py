"""Each feature through each interface that users call, at two sizes."""
