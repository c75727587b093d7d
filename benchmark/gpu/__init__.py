"""The GPU path: measuring a card from end to end, and compiling for one that is not there."""
