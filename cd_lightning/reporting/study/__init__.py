"""Many runs as one report: the paper's figures and tables, and a page."""
