"""One file an algorithm. Each stands alone, and imports nothing from here."""
