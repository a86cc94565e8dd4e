"""Speed, memory and quality, beside peers in the same run. See docs/benchmarks.md."""
