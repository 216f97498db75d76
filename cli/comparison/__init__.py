"""What `mortise compare` is made of."""
