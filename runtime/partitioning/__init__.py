"""Gives the nodes out to providers, and records why."""
