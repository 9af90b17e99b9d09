"""Starts and joins Ray, with the settings that keep it from reaching outside."""
