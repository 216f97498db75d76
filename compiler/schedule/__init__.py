"""What providers share when they turn steps into launches: layouts, loop nests and memory."""
