"""`mfsdp-reshard bench`: transfers beside their peers, on two ranks of this machine."""
