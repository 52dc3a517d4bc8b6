import pytest

from runner.record.secrets import redact


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("http://me:hunter2@host:5000/a", "http://me:***@host:5000/a"),
        ("postgresql://me:hu/nt@er2@host/db", "postgresql://me:***@host/db"),
        ("postgresql://me:12/34@host/db", "postgresql://me:***@host/db"),
        ("redis://:hunter2@host", "redis://:***@host"),
        ("mysql://host/db?password=hunter2&ssl=1", "mysql://host/db?password=***&ssl=1"),
        ("http://host:5000/runs by me@host", "http://host:5000/runs by me@host"),
    ],
)
def test_passwords_in_uris(text, shown):
    assert redact(text) == shown
