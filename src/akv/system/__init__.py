"""The server. Its public surface is the command line and HTTP; these modules may change in any release."""
