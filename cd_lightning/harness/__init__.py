"""What is set up around a Trainer, for the command line and for `probe` alike."""
