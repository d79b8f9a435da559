"""Plumbing that all layers share: whole-file writes, devices, ranks and plain records."""
