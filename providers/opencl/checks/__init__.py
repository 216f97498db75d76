"""What is found out about a device before its first use: whether it is right, and how fast."""
