"""What `mfsdp-reshard plan` needs: layouts without ranks, and tables."""
