"""What the commands have in common: options, inputs and display."""
