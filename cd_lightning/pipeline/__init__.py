"""The steps of a run, which join the folders for the Lightning classes, and need no Lightning."""
