"""Benchmarks. Each module of `suites` is one suite; `harness` and `clients` are what they share."""
