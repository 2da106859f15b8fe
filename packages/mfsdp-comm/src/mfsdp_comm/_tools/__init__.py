"""What the `mfsdp-comm` command runs. The library imports none of it."""
