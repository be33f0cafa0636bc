import pytest

from akv.lab.replay.figures import summary_of


def result(started_at, wall_s, *turns, error=None):
    counts = {"history_tokens": 9, "active_tokens": 8, "computed_tokens": 7}
    timed = [counts | {"first_token_s": a, "whole_s": b, "output_tokens": tokens} for a, b, tokens in turns]
    return {"started_at": started_at, "wall_s": wall_s, "turns": timed, "error": error}


def test_rates_are_over_the_time_in_which_any_run_went_and_percentiles_over_requests():
    results = [
        result(100, 6, (1, 2, 11), (2, 4, 5)),
        result(101, 2, (2, 2, 1)),
        result(104, 4, (3, 4, 2)),
        result(900, 2, (1, 2, 6), error={"code": "interrupted"}),
    ]
    summary = summary_of("full", 5, results)
    assert (summary["runs"], summary["finished_runs"], summary["requests"], summary["wall_s"]) == (5, 3, 5, 10)
    assert (summary["requests_per_s"], summary["output_tokens_per_s"], summary["computed_tokens"]) == (0.5, 2.5, 35)
    assert summary["whole_s"] == {"p50": 2, "p95": 4}
    assert summary["first_token_s"] == pytest.approx({"p50": 2, "p95": 2.8})
    assert summary["per_token_s"] == pytest.approx({"p50": 0.35, "p95": 0.925})  # of 0.1, 0.2, 0.5 and 1


def test_with_no_request_there_is_no_rate():
    summary = summary_of("full", 1, [])
    assert (summary["requests_per_s"], summary["whole_s"]) == (None, {"p50": None, "p95": None})
