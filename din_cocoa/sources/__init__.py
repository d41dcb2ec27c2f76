"""One module for each source of data: its downloads, its reader and its defaults."""
