"""Pretrained encoders, and the features and pixels that methods read."""
