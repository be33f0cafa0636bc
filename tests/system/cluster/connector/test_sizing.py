from types import SimpleNamespace

import psutil
import pytest

from akv.system.cluster.connector import sizing

WINDOW, TOKEN_BYTES = 40_960, 147_456  # Qwen3-8B


@pytest.mark.parametrize(
    ("room_windows", "windows"),
    [(1000, 64), (20, 10), (1.5, 1), (0.5, 0.45)],
    ids=["no more than is of use", "half of the room", "more for one window", "never all"],
)
def test_the_store_follows_the_window_and_the_room(room_windows, windows):
    assert sizing.default_tokens(WINDOW, TOKEN_BYTES, int(room_windows * WINDOW * TOKEN_BYTES)) == windows * WINDOW


@pytest.mark.parametrize(
    ("titles", "share"),
    [(["VLLM::EngineCore_DP0", "VLLM::EngineCor", "VLLM::Worker", "python", None], 1 / 8), (["VLLM::Worker"], 1 / 4)],
    ids=["two engines", "the engine is on another machine"],
)
def test_the_workers_of_all_engines_on_the_machine_share_its_free_memory(monkeypatch, titles, share):
    monkeypatch.setattr(psutil, "process_iter", lambda _: [SimpleNamespace(info={"name": each}) for each in titles])
    monkeypatch.setattr(sizing, "free_bytes", lambda: 2**30)
    assert sizing.room_of_a_worker(4) == share * 2**30
