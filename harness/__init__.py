"""Real servers and workers as local processes, for the tests, the demo and the benchmarks."""
