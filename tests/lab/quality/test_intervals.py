import math
import random
import statistics

import pytest

from akv.lab.quality.intervals import pass_rate, ratio_over_tasks


@pytest.mark.parametrize(("passes", "trials"), [(0, 20), (3, 20), (20, 20), (81, 263)])
def test_each_end_of_a_pass_rate_is_the_rate_from_which_the_result_lies_just_at_the_limit(passes, trials):
    rate = pass_rate(passes, trials)
    assert rate.low <= rate.value == passes / trials <= rate.high
    assert rate.high - rate.low > 0.1
    for end in (rate.low, rate.high):
        assert abs(rate.value - end) == pytest.approx(1.959964 * math.sqrt(end * (1 - end) / trials), abs=1e-6)


@pytest.mark.parametrize(("tasks", "quantile"), [(2, 12.706), (3, 4.303), (11, 2.228), (1001, 1.962)])
def test_tasks_of_one_size_give_students_interval(tasks, quantile):
    values = [random.Random(task).random() for task in range(tasks)]
    interval = ratio_over_tasks((str(task), 7 * value, 7) for task, value in enumerate(values))
    assert interval.value == pytest.approx(statistics.mean(values))
    spread = quantile * statistics.stdev(values) / math.sqrt(tasks)
    assert (interval.value - interval.low, interval.high - interval.value) == pytest.approx((spread, spread), rel=1e-3)


def test_repeating_a_task_does_not_narrow_the_interval():
    rows = [("a", 1.0, 10), ("b", 4.0, 30), ("c", -1.0, 20)]
    assert ratio_over_tasks(rows * 5).high == pytest.approx(ratio_over_tasks(rows).high)


def test_one_task_has_no_interval():
    assert ratio_over_tasks([("a", 1, 4), ("a", 2, 8)]).written(".2f") == "0.25"
