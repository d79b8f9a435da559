"""What every other folder stands on: errors, notices, whole-file writes and exact products."""
