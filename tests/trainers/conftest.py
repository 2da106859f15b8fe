import os

# Before the libraries are imported, which is when they read these. TRL would report each trainer.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
