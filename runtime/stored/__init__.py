"""Stores whole sessions in files, which a later process maps and runs."""
