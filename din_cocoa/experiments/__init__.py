"""Planning, running and identifying experiments."""
