# Each needs its framework, and changes torch to suit it. Its nox session names the file.
collect_ignore = ["test_megatron.py", "test_torchtitan.py"]
