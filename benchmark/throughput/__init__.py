"""How fast a simulator, a run or a GPU goes."""
