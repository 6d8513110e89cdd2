"""The time that sampling needs to reach a given error, in Gricean and in WebPPL."""
