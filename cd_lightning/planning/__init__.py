"""Planning a run before any weights load, and then loading its states."""
