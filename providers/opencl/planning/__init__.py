"""Chooses layouts and packings, and lists the variants of each kernel for the tuner."""
