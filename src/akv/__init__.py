"""Cache engineering for agents. The client is `akv.agent`; the server is the `akv serve` command."""

__version__ = "0.3.0"
