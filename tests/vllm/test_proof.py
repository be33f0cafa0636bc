"""The check at start, on a trained model in bfloat16, where rounding is nearest to a fault."""

import os
from pathlib import Path

import pytest

from akv.system.cluster.connector.settings import vllm_flags
from akv.system.cluster.launch import running_vllm


@pytest.fixture(scope="module")
def turns(tmp_path_factory):
    return tmp_path_factory.mktemp("rig") / "turns"


@pytest.fixture(scope="module")
def vllm(start_vllm, smollm, turns):
    flags = [flag.replace("akv.system.cluster.connector.hooks", "misturning") for flag in vllm_flags(2**27)]
    paths = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = {"PYTHONPATH": paths, "TURNS": str(turns)}
    with start_vllm(smollm, "--dtype=bfloat16", "--max-model-len=512", *flags, store_bytes=None, env=env) as vllm:
        yield vllm


@pytest.mark.parametrize("factor", [1, 0, -1, 2], ids=["right", "no turn", "the wrong way", "twice as far"])
def test_only_a_connector_that_turns_keys_rightly_is_used(vllm, smollm, turns, factor):
    turns.write_text(str(factor))
    with running_vllm(smollm, (), vllm.url) as engine:
        assert engine.traits.operations == ("copied" if factor == 1 else "refused")
        assert factor == 1 or "a trial reposition" in engine.traits.description
        assert "not tested" not in engine.traits.description
