"""Lowers rewritten ATen graphs to the native steps of csrc/engine, and runs them."""
