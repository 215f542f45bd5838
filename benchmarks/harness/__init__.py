"""The systems under test, the load driver, the sink and the reporting that the benchmarks share."""
