"""`mfsdp-comm bench`."""
