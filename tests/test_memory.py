"""`worker.max_memory_mb` holds, in `run` and in the commands. Each backlog here is twice that size."""

import pytest
from support import batch

from rig.app import Escaped
from rig.bench_commands import timed
from rig.process import peak_megabytes

LIMIT = 80


@pytest.fixture(params=["plain", "encrypted"])
def large(world, request):
    if request.param == "encrypted":
        world.use_encryption()
    world.settings["worker"] |= {"max_memory_mb": LIMIT, "max_message_bytes": 4 << 20}
    return [Escaped(f"large{number}", size=4_000_000) for number in range(40)]


def test_small_messages_then_large_ones_with_escapes_while_a_store_hangs(world, app, large):
    healthy, hanging = world.stand_ins()
    # A message that was returned more often than this would be a dead letter.
    world.settings["rabbitmq"] |= {"queue_type": "quorum", "delivery_limit": 3}
    world.start().stop()
    healthy.delay = 0.2
    # The store ends each hang itself. On a busy machine, a short timeout would repeat healthy uploads too.
    hanging.mode, hanging.delay, hanging.spare_probes = "reset", 2, True
    app.send(*(many := [*batch(100), *large, *batch(200, "after")]))
    worker = world.start()

    world.wait_for_urls(len(many))
    assert peak_megabytes(worker.pid) < LIMIT
    assert all(len(healthy.get(one.key)) >= len(one.material) for one in many)
    assert set(healthy.puts.values()) == {1}
    # The prefetch grows back in steps, each of which needs twice as many small messages.
    app.send(*batch(400, "later"))
    worker.wait_for_log("prefetch=48", 2)


def test_large_messages_that_fail(world, app, large):
    world.settings["retry"]["max_retries"] = 1
    world.declare()
    app.flood(one.body for one in large)
    worker = world.start()

    dead = "SELECT count(*) FROM identity_uploader_held WHERE state = 'dead'"
    worker.wait_until("the dead letters", lambda: app.value(dead) == len(large), 600)
    assert peak_megabytes(worker.pid) < LIMIT


def test_the_commands(world, app, large):
    _, second = world.stand_ins()
    app.add_rows(large)
    (file := world.folder / "messages.jsonl").write_bytes(b"\n".join(one.body for one in large))
    peaks = {}
    for command in (["publish", file], ["backlog", "park"], ["backlog", "process"], ["verify", "--repair"]):
        second.objects.clear()
        peaks[str(command)] = timed(world, *command)[1]

    assert world.run("fetch", large[0].certify_id).stdout == large[0].material
    assert world.json("verify")[0]["checked"] == len(large)
    assert {command: peak for command, peak in peaks.items() if peak >= LIMIT} == {}


def test_too_little_for_the_largest_message_is_a_mistake_that_names_enough(world):
    world.settings["worker"]["max_message_bytes"] = 64 << 20
    said = world.run("check", status=2).stderr.decode()
    assert "worker.max_memory_mb: write 432 or more" in said

    world.settings["worker"]["max_memory_mb"] = 432
    world.run("check")
