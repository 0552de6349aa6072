from unittest.mock import Mock

import pytest

from insonify_training.storage import retry


@pytest.fixture
def delays(monkeypatch):
    """Replace the module's clock with one that only sleeping advances, and record the sleeps."""
    delays = []
    monkeypatch.setattr(retry, "time", Mock(sleep=delays.append, monotonic=lambda: sum(delays)))
    return delays


def test_transient_error_is_retried_with_backoff(delays):
    assert retry.call_with_retries(Mock(side_effect=[OSError, OSError, "data"])) == "data"
    assert delays == [0.25, 0.5]


def test_persistent_error_is_raised_at_the_timeout(delays):
    with pytest.raises(OSError, match="disk full"):
        retry.call_with_retries(Mock(side_effect=OSError("disk full")))
    assert 0 <= retry.RETRY_TIMEOUT_SECONDS - sum(delays) < retry.MAX_DELAY_SECONDS


@pytest.mark.parametrize("error_type", [FileNotFoundError, PermissionError])
def test_permanent_error_is_not_retried(delays, error_type):
    with pytest.raises(error_type):
        retry.call_with_retries(Mock(side_effect=error_type))
    assert delays == []
