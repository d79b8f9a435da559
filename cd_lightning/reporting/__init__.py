"""Shows runs: in the terminal, a notebook, figures, TensorBoard and the report."""
