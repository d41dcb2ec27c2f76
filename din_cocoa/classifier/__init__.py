"""The classifier for users' photos."""
