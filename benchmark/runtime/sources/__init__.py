"""Where steps come from: envpool, Gymnasium and JAX, behind one protocol."""
