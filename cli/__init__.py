"""The `mortise` command."""
