"""Code that every package shares: atomic file writes, devices, ranks and plain records."""
