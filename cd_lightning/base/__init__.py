"""What every other folder stands on: errors, whole-file writes, exact products and ranks."""
