"""The ops of `torch.ops.dilconv`: fake kernels, derivatives, vmap rules and FLOP formulas."""
