"""Compiling for a GPU that is not there. This folder is installed as `jitrl.gpu`."""
