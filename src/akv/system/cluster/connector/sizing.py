"""How large the store is when nobody has said."""

import psutil

from akv.system.memory import free_bytes

MOST_WINDOWS = 64


def default_tokens(window_tokens: int, token_bytes: int, room_bytes: int) -> int:
    """Half of the room, or most of it where one window needs that."""
    room_tokens = room_bytes // token_bytes
    one_window = min(window_tokens, room_tokens * 9 // 10)
    return min(max(room_tokens // 2, one_window), MOST_WINDOWS * window_tokens)


def room_of_a_worker(workers_of_an_engine: int) -> int:
    """Its share of this machine's free memory, in bytes. A store that has been promised but not filled counts as free.

    Engines are counted by their processes' titles, since vLLM does not tell those of a dense model of one another.
    """
    engines = sum("::EngineCor" in (process.info["name"] or "") for process in psutil.process_iter(["name"]))
    return free_bytes() // (max(engines, 1) * workers_of_an_engine)
