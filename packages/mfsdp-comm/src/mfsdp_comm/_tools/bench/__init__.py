"""`mfsdp-comm bench`. The other packages' benchmarks share `cluster`, `meters` and `llama_8b`."""
