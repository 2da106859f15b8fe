"""What the engine runs on: the mesh and its backends, streams, and communication memory."""
