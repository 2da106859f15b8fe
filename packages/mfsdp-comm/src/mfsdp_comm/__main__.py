"""For `torchrun -m mfsdp_comm`."""

from mfsdp_comm._cli import main

if __name__ == "__main__":
    main(prog_name="mfsdp-comm")
