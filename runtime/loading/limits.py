"""What a model may not exceed. Each is far above what real models need."""

MOST_NODES = 1_000_000
"""Once functions are inlined: a few that call each other twice can stand for billions."""

MOST_NESTING = 24
"""Of subgraphs. protobuf gives up at about 32."""

MOST_CALL_DEPTH = 64
"""Of functions that call functions."""
