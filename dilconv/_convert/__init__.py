"""`convert`, `revert`, ONNX, and the loaders of stored models."""
