"""The convolution ops. Importing this package registers them in full."""

from dilconv._conv import batching, derivatives  # noqa: F401
