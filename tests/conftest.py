import pytest

from rig import servers
from rig.world import World, build


@pytest.fixture(scope="session")
def binary():
    return build()


@pytest.fixture(scope="session")
def stack():
    with servers.stack() as stack:
        yield stack


@pytest.fixture
def world(stack, binary):
    """A new database, new buckets and no queues. Retries come quickly unless a test says otherwise."""
    with World(stack, binary) as world:
        world.settings["retry"]["delay_ms"] = 200
        yield world
        for process in world.processes:
            print(f"--- {process.log_file.name}\n{process.log[-5000:]}")
    # A test may have left a server down.
    for server in (stack.broker, stack.postgres, *stack.minios):
        server.start()


@pytest.fixture
def app(world):
    return world.app
