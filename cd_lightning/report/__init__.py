"""Many runs on one page, with their figures and tables.

`collecting.py` reads folders as a `Study`, and `assembly.py` makes a report of it. An experiment
adds to that through its `Part` of a run, or through a `Chapter` of its own.
"""
