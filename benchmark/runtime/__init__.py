"""What a training run needs besides its algorithm. `jitrl bundle` joins it into each file.

Joining drops the relative imports, so every name at the top level of these modules must be unique.
Those from `algorithm` then mean the file's own. The driver may import the modules that load no JAX:
errors, files, sharing, spelling and parsing.
"""
