"""Turns a request into tokens and settings for the workers, by the files of its model."""
