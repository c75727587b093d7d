"""An algorithm file from outside: its sections, its bundling, its flags and its module."""
