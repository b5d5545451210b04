"""The torch.compile backend and `fuse`."""
