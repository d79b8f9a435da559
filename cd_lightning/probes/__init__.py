"""The stack of logistic probes, its objective, its optimizer and its metrics."""
