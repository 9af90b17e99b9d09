"""Puts a conversation to a chat template in a form that the template neither refuses nor shows only in part."""
