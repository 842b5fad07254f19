"""Checks of the ops against their references, for the tests and for `fgvc-fast info --check`."""
