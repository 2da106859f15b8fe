"""The training benchmark behind `mfsdp-fsdp2 bench`."""
