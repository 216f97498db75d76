"""Describes each anchor's work once, for all providers. A provider only chooses a schedule."""
