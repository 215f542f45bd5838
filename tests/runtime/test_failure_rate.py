from hypothesis import given
from hypothesis import strategies as st

from tocsin_runtime.failures.failure_rate import FAILURE_THRESHOLD, WINDOW_SIZE, FailureRateBreaker


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.floats(0, 100)), max_size=100))
def test_breaker_limits_dead_letters_when_all_items_fail(failures):
    breaker, now, dead_letter_count = FailureRateBreaker(), 1.0, 0
    for index, (tenant, interval) in enumerate(failures):
        now += interval
        dead_letter_count += breaker.record_failure(tenant, str(index), "KeyError", now)
    assert dead_letter_count == min(len(failures), FAILURE_THRESHOLD - 1)


@given(st.lists(st.integers(1, 4), max_size=40))
def test_frequent_successes_keep_the_breaker_closed(failure_counts):
    breaker = FailureRateBreaker()
    for batch, failure_count in enumerate(failure_counts):
        assert all(breaker.record_failure("a", f"{batch}/{n}", "KeyError", 1) for n in range(failure_count))
        breaker.record_success(1, ["a"], 1)


def test_tenant_is_exempt_only_while_another_tenant_succeeds():
    breaker = FailureRateBreaker()

    def count_dead_letters(now):
        return sum(breaker.record_failure("a", f"{now}/{n}", "KeyError", now) for n in range(3 * WINDOW_SIZE))

    assert count_dead_letters(1) == FAILURE_THRESHOLD - 1
    breaker.record_success(1, ["b"], 2)
    assert count_dead_letters(3) == 3 * WINDOW_SIZE
    assert count_dead_letters(100) == FAILURE_THRESHOLD - 1
