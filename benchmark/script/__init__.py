"""An algorithm file as the driver and the tools see it: its versions, its flags and its module."""
