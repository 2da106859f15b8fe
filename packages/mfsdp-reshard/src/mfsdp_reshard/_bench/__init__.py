"""`mfsdp-reshard bench`: transfers beside their peers."""
