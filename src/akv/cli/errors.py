class CommandError(Exception):
    """A failure that the user can mend: printed as one line, with no traceback, and exit status 1."""
