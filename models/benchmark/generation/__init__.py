"""Races the runtimes that specialise in generating text."""
