"""`akv serve --engine vllm` where the server has more to do: sliding windows, and ranks that each have a store."""

import pytest

from tests.families import FAMILIES
from tests.system.api.wire import MESSAGES, complete, connect, post
from tests.tiny import save_tiny_model
from tests.vllm.serving import PROBE, SERVE, rows_of, serving

DROP = {"drop_message": {"2": [1]}}


@pytest.fixture
def own(vllm_python, vllm_environment):
    def start(folder, *flags, **environment):
        command = [*SERVE, folder, "--port=0", "--quiet", "--dtype=float32", "--engine=vllm", "--store-size=64MB"]
        command += ["--vllm-python", vllm_python, "--", "--enforce-eager", "--max-model-len=1024", *flags]
        return serving(command, vllm_environment | environment)

    return start


def test_gpt_oss_is_exact_with_a_reposition_and_refuses_a_gap_in_its_window(own, serve, tmp_path):
    rope = FAMILIES["gpt-oss"]["rope_parameters"] | {"beta_fast": 32.0, "beta_slow": 1.0}
    shape = {"head_dim": 32, "hidden_size": 128, "intermediate_size": 128, "sliding_window": 48}
    folder = save_tiny_model(tmp_path, **FAMILIES["gpt-oss"] | shape | {"rope_parameters": rope})
    with own(folder) as (client, _), serve(folder, "--dtype=float32") as (url, _), connect(url) as embedded:
        far = [*MESSAGES[:2], {"role": "assistant", "content": "long " * 12}, MESSAGES[3]]
        for fields in {}, DROP | {"reposition": [2]}, DROP | {"messages": far}:
            ours, theirs = (rows_of(complete(each, **fields, **PROBE, max_tokens=8)) for each in (client, embedded))
            assert ours[0] == theirs[0]
            assert ours[1] == pytest.approx(theirs[1], abs=1e-3)
        refused = post(client, **DROP)
        assert (refused.status_code, "Add a reposition" in refused.text) == (400, True)


def test_a_conversation_stays_on_its_data_parallel_rank(own, tmp_path):
    folder = save_tiny_model(tmp_path, head_dim=32)
    with own(folder, "--data-parallel-size=2", VLLM_ENABLE_V1_MULTIPROCESSING="1") as (client, line):
        assert "2 replicas seen" in line
        for salt in "abcdefgh":
            replies = [complete(client, **DROP, cache_salt=salt, max_tokens=1) for _ in range(4)]
            assert [reply["usage"]["prompt_tokens_details"]["computed_tokens"] for reply in replies[1:]] == [1, 1, 1]
