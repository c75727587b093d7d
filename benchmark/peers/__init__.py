"""Other libraries behind the flags and the run folder of the algorithm files."""
