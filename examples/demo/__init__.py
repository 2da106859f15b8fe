"""What train.py needs besides its training loop."""
