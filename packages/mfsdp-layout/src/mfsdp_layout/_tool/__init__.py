"""What `mfsdp-layout plan` estimates, recommends and prints."""
