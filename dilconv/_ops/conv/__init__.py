"""The convolution ops. Importing this package registers them in full."""

from dilconv._ops.conv import batching, chain, derivatives  # noqa: F401
