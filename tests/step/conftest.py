import jax
import pytest

_EVENTS = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: event.endswith("backend_compile_duration") and _EVENTS.append(event)
)


@pytest.fixture(autouse=True)
def nothing_is_compiled():
    """These tests are quick because they only trace."""
    _EVENTS.clear()
    yield
    assert not _EVENTS, "XLA compiled something"
