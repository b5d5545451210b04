"""Everything that rewrites a model or a graph to run on dilconv's kernels."""
