"""Committing a folder to a Hub repository."""
