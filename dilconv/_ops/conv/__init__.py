"""The convolution ops. Importing this package registers them in full."""

from dilconv._ops.conv import batching, derivatives  # noqa: F401
