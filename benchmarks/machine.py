import os
import platform
from pathlib import Path


def describe() -> str:
    """The CPU, as exactly as the system tells it: virtual machines often give only a family and a model."""
    name = platform.processor() or platform.machine()
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        lines = (line.partition(":") for line in cpuinfo.read_text().splitlines())
        facts = {key.strip(): value.strip() for key, _, value in lines}
        if "model name" in facts:
            name = f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"
    return f"{name}, {os.cpu_count()} cores"
