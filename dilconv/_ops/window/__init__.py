"""Window reductions, pools and scans. Importing it registers their ops and derivatives."""

from dilconv._ops.window import derivatives, ops, scans

__all__ = ["derivatives", "ops", "scans"]
