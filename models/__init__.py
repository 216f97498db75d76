"""The catalog of real models and their benchmark. Nothing in the product imports it."""
