"""One module for each family of operators: its recipes, and its known differences."""
