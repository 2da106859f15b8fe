"""`mfsdp-comm bench`. The other packages' benchmarks share parts of it, through `bench_support`."""
