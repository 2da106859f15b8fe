"""Training steps on simulated clusters, beside stock FSDP2. See docs/simulated-gpu.md."""
