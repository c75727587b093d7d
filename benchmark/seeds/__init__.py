"""Many seeds of one file as one compiled program, into ordinary run folders."""
