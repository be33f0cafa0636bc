class LabError(Exception):
    """A bad file, option or server. The message says what to mend."""
