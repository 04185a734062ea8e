"""The benchmarks behind `moe-mx bench`."""
