"""From fused steps to launches: layouts, packed weights, and the variants of each kernel."""
