"""Files at any URL, output directories, and the run directory."""
