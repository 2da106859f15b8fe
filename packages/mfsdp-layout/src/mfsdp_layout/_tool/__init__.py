"""What the `mfsdp-layout` command is made of. The library does not import it."""
