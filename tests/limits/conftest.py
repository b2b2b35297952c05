import pytest

ADDRESS_SPACE = 3 << 30  # mostly threads' stacks and arenas, which are reserved and never touched


@pytest.fixture
def capped(fleet):
    """Starts a standalone daemon in which a runaway allocation fails at once."""

    def start(**settings):
        under = ("prlimit", f"--as={ADDRESS_SPACE}", "env", "MALLOC_ARENA_MAX=2")
        return fleet.serve(under=under, **settings)

    return start
