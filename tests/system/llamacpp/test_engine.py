"""Slots, files, and what goes wrong with them."""

import os
import shutil
import stat
import time
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from akv.system.contract import Operation, TooCostlyError, UnavailableError, UnsupportedError
from akv.system.llamacpp import engine as engine_module
from akv.system.llamacpp import slot_file
from tests.support.engines import collect, submit
from tests.support.llama import TOLERANCE, error_of, request, started, tiny_gguf

TOKENS = [3 + index * 7 % 250 for index in range(150)]
FIRST = [Operation(50, ((5, 25),), True)]
BOTH = [*FIRST, Operation(120, ((30, 60),), True)]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny_gguf(tmp_path_factory.mktemp("model"))


def usage_of(engine, model, *history, **options):
    """Of an answer that is exact."""
    updates = collect(submit(engine, asked := request(*history, **options)))
    assert error_of(model, asked, updates) <= TOLERANCE
    return updates[0].usage


def until(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def child():
    (found,) = [
        each
        for each in psutil.Process().children(True)
        if "--slot-save-path" in each.cmdline()[:-1] and not each.children()
    ]
    return found


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_conversations_share_a_slot_and_resume_after_a_restart_and_after_a_crash(tmp_path, monkeypatch, family):
    model, file = tiny_gguf(tmp_path, family)
    with started(file, spill_dir=tmp_path) as engine:
        for salt in ("secret", "b"):
            usage_of(engine, model, TOKENS[:100], FIRST, salt=salt)
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "llamacpp").iterdir())

    monkeypatch.setattr(engine_module, "SAVE_SOON_S", 0.01)
    with started(file, spill_dir=tmp_path) as engine:
        assert usage_of(engine, model, TOKENS[:100], FIRST, salt="c").computed_tokens == 100
        for salt in ("b", "secret"):
            usage = usage_of(engine, model, TOKENS, BOTH, salt=salt)
            assert (usage.computed_tokens, usage.from_disk_tokens) == (50, 80)
        until(
            lambda: (
                len(engine.launched.folder.saved[-1].contents.history) == 150
                and engine.launched.folder.saved[-1].contents.salt == engine._slots[0].contents.salt
            )
        )
        child().kill()
        until(lambda: not engine.alive)
        with pytest.raises(UnavailableError, match="llama-server has failed"):
            collect(submit(engine, request([*TOKENS, 5], BOTH, salt="b")))

    with started(file, spill_dir=tmp_path) as engine:
        for salt in ("b", "secret"):
            assert usage_of(engine, model, [*TOKENS, 5], BOTH, salt=salt).computed_tokens == 1
    with started(file, "--rope-freq-base", "500", spill_dir=tmp_path) as engine:
        assert collect(submit(engine, request([*TOKENS, 5], BOTH, salt="b")))[0].usage.computed_tokens == 151


def test_the_log_says_that_the_server_was_killed(dense, capsys):
    with started(dense[1]) as engine:
        child().kill()
        until(lambda: not engine.alive)
    assert "llama-server was ended by signal 9" in capsys.readouterr().err


def test_a_damaged_file_is_never_used(tmp_path, dense):
    model, file = dense
    with started(file, spill_dir=tmp_path) as engine:
        for salt in (".slot", ".keys", ".json", "gone"):
            usage_of(engine, model, TOKENS[:100], FIRST, salt=salt)
        usage_of(engine, model, TOKENS[:9])
        states = [each for each in engine.launched.folder.saved if each.contents.origins]
    for saved, suffix in zip(states, (".slot", ".keys", ".json"), strict=False):
        path = (saved.contents.origins if suffix == ".keys" else saved.file).path.with_suffix(suffix)
        content = path.read_bytes()
        middle = len(content) // 2
        zeroed = content[:middle] + bytes(2000) + content[middle + 2000 :]
        path.write_bytes(content.replace(b"[5, 25]", b"[6, 26]") if suffix == ".json" else zeroed)
    states[3].file.path.unlink()
    with started(file, spill_dir=tmp_path) as engine:
        computed = [
            usage_of(engine, model, TOKENS, BOTH, salt=salt).computed_tokens
            for salt in (".slot", ".keys", ".json", "gone")
        ]
    assert computed == [100, 50, 100, 100]  # from the file before the first operation; lost origins cost nothing


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_gives_a_clear_error_or_a_rebuild_and_later_heals(dense, monkeypatch):
    model, file = dense
    with started(file) as engine:
        folder, new_file = engine.launched.folder, engine.launched.folder.new_file

        def on_a_full_disk(*suffix):
            (file := new_file(*suffix)).path.symlink_to("/dev/full")
            return file

        usage_of(engine, model, TOKENS[:100], FIRST)
        monkeypatch.setattr(folder, "new_file", on_a_full_disk)
        with pytest.raises(UnavailableError, match="Is its disk full"):
            collect(submit(engine, request(TOKENS, BOTH)))
        with pytest.raises(TooCostlyError):
            collect(submit(engine, request(TOKENS, BOTH, most=150)))
        usage_of(engine, model, TOKENS[::-1])
        monkeypatch.undo()
        shutil.rmtree(folder.path)  # as a cleaner of old temporary files would
        usage_of(engine, model, TOKENS, BOTH)


def test_the_folder_is_private_and_bounded_and_leaves_other_files_alone(tmp_path, dense):
    model, file = dense
    (folder := tmp_path / "llamacpp").mkdir()
    (folder / "notes.json").touch(0o600)
    with started(file, spill_dir=tmp_path, spill_bytes=300_000) as engine:
        for salt in "abcdefgh":
            usage_of(engine, model, TOKENS, BOTH, salt=salt)
        assert engine.stats().evicted_tokens
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    assert 100_000 < sum(sizes.values()) <= 300_000
    assert "notes.json" in sizes
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}


def test_a_slot_that_was_changed_behind_its_back_is_noticed(dense):
    model, file = dense
    with started(file) as engine:
        usage_of(engine, model, TOKENS[:100], FIRST)
        engine.launched.server.compute(0, engine._slots[0].contents.history.tokens[:10])
        assert usage_of(engine, model, TOKENS[:110], FIRST).computed_tokens == 60


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_a_prefill_that_is_cancelled_stops_and_keeps_what_it_did(tmp_path, monkeypatch, family):
    _, file = tiny_gguf(tmp_path, family, max_position_embeddings=16384)
    asked, heard = request(TOKENS * 100), []
    with started(file, "-b", "128") as engine:
        complete = engine.launched.server.complete

        def cancelling(*arguments):
            for event in complete(*arguments):
                if event["prompt_progress"]["processed"] >= 256:
                    cancel()
                yield event

        monkeypatch.setattr(engine.launched.server, "complete", cancelling)
        with engine._changed:
            cancel = engine.submit(asked, heard.append)
        until(lambda: not engine.stats().running)
        monkeypatch.undo()
        (update,) = collect(submit(engine, replace(asked, tokens=asked.tokens[:3000])))
    assert not heard
    assert 256 <= update.usage.cached_tokens < 2900


@pytest.mark.parametrize(
    ("flags", "reason"), [((), "has version"), (("-fa", "on", "-ctk", "q4_0", "-ctv", "f16"), "keys are not stored as")]
)
def test_what_cannot_be_edited_is_still_served_and_still_shares_its_slot(tmp_path, monkeypatch, flags, reason):
    _, file = tiny_gguf(tmp_path, head_dim=32)
    if not flags:
        monkeypatch.setattr(slot_file, "_WORDS_OF_CELL", {})
    with started(file, *flags) as engine:
        assert engine.traits.operations == "refused"
        assert "auto rebuilds" in engine.traits.description
        assert reason in engine.traits.description
        with pytest.raises(UnsupportedError, match="cache_policy auto"):
            submit(engine, request(TOKENS, FIRST))
        turns = [request(TOKENS[:stop], salt=salt) for stop in (100, 150) for salt in "ab"]
        assert [collect(submit(engine, turn))[0].usage.computed_tokens for turn in turns] == [100, 100, 50, 50]


def test_the_less_of_an_idle_slot_is_new_the_later_it_is_written_again(dense, tmp_path):
    model, file = dense
    with started(file, spill_dir=tmp_path) as engine:
        usage_of(engine, model, TOKENS, [])
        held = engine._slots[0].contents
        waits = [engine._patience_s(SimpleNamespace(contents=held, unsaved_tokens=new)) for new in (150, 10, 1)]
    assert waits == pytest.approx([2, 56.25, 562.5])
