"""Every setting, and the errors and warnings that a user sees."""

VERSION = "0.4.0"
