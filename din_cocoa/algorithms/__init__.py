"""The methods of an experiment: adapters for DIN and COCOA, and the baselines."""
