"""What our own providers share: lowering a partition, and reusing its code across sizes."""
