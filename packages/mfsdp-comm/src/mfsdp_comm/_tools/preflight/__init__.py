"""`mfsdp-comm preflight`."""
