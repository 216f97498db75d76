"""The loop IR: tensors defined by scalar expressions over their indices."""
