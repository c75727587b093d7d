"""`jitrl run`: plans a grid, runs it, and watches over it. Nothing here starts JAX."""
