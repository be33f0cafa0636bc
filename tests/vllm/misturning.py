"""The connector as vLLM loads it for one test server. It multiplies every turn of a key by the number in a file."""

import os
from pathlib import Path

from akv.system.cluster.connector.hooks import AKVConnector
from akv.system.cluster.connector.ledger import Ledger

__all__ = ["AKVConnector"]


def load(*arguments, rightly=Ledger.load):
    copy = rightly(*arguments)
    return copy._replace(turns=copy.turns * int(Path(os.environ["TURNS"]).read_text()))


Ledger.load = load
