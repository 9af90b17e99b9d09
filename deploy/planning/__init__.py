"""Checks the options, finds the models' files, and builds the frontends' settings and the plan of workers."""
