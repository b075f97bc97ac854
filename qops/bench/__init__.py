"""The benchmark. `suite` times the `contenders` and `peers`; `results`, `table` and `plot` report."""
