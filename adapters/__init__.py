"""Other people's interfaces over the runtime."""
