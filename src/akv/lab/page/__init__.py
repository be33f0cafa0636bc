"""A comparison as one page that needs no network."""

import base64
import hashlib
import json
from importlib.resources import files
from string import Template

from akv.lab.estimate.comparison import Comparison
from akv.lab.page.data import page_data

__all__ = ["page_of"]


def page_of(comparison: Comparison) -> str:
    shell, style, script = (
        files(__name__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    # With no "<" in it, nothing in the data can end its element. The script then puts it on the page as text only.
    data = json.dumps(page_data(comparison), separators=(",", ":")).replace("<", "\\u003c")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template(shell).substitute(style=style, script=script, script_hash=script_hash, data=data)
