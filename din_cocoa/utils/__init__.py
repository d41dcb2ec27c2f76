"""Files, devices, processes and downloads."""
