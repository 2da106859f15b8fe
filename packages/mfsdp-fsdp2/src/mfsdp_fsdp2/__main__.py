"""For `torchrun -m mfsdp_fsdp2` and `accelerate launch -m mfsdp_fsdp2`."""

from mfsdp_fsdp2._cli import main

if __name__ == "__main__":
    main(prog_name="mfsdp-fsdp2")
