"""What the released version left behind opens whole, and is finished."""

from rig import released
from rig.app import DEAD, EXCHANGE, MAIN, RETRY
from rig.process import wait_for
from rig.released import verification


def test_everything_that_version_1_left_is_opened_and_finished(world, app):
    stores = world.stand_ins()
    released.restore(world)
    app.channel.queue_bind(MAIN, EXCHANGE, "unbound")
    world.run("check")
    worker = world.start()

    by_itself = "stored owed retry-lost retrying queued outbox-arrived outbox-new outbox-refused"
    world.wait_until_stored(*map(verification, by_itself.split()))
    dead = world.wait_for_dead(3)
    assert [(row["certify_id"], row["reason"]) for row in world.json("dlq", "list")] == [
        (letter.certify_id, letter.reason) for letter in dead
    ]
    assert {letter.certify_id for letter in dead} == {"dead", "dead-queued", None}
    assert world.run("fetch", "stored").stdout == verification("stored").material
    assert [row.get("problem") for row in world.json("verify", status=1)] == ["half erased", "erased", None]

    world.run("erase", "--username", verification("half-erased").username, "--yes")
    world.run("backlog", "process")
    world.run("dlq", "replay", "--all")
    app.flood(verification(name).body for name in ("erased", "half-erased"))
    world.wait_until_stored(*map(verification, ["parked", "dead", "dead-queued"]))
    worker.wait_for_count("erased", 2)

    assert [letter.body for letter in world.wait_for_dead()] == [b"not json"]
    wait_for("nothing to wait", lambda: not (world.owed() or world.held("retrying") or world.held("parked")))
    assert app.value("SELECT count(content) FROM mq_message") == 0
    assert not any(map(app.depth, (MAIN, RETRY, DEAD)))
    assert not any("erased" in key for store in stores for key in store.objects)
    assert not any(store.puts[verification("stored").key] for store in stores)
    (totals,) = world.json("verify")
    assert (totals["checked"], totals["erased"], totals["objects"]) == (11, 2, 11)


def test_a_command_that_only_shows_or_asks_leaves_old_tables_as_they_are(world, app):
    world.stand_ins()
    released.restore(world)
    world.settings["retention"] = {"material_days": 5}
    erase, version = ("erase", "--certify-id", "stored"), "SELECT max(version) FROM identity_uploader_schema"
    before = app.sql(version)
    for command in (erase, (*erase, "--dry-run", "--yes"), ("expire", "--dry-run"), ("retire", "gone")):
        assert b"run `identity-uploader migrate`" in world.run(*command, status=1).stderr
    assert app.sql(version) == before
    world.run(*erase, "--yes")
    assert app.sql(version) > before
