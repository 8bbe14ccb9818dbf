"""The speed table of `benchmarks.gpu`."""
