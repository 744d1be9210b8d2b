"""`dlq list`, `show`, `replay` and `discard`."""

import json

import pytest
from support import as_spring_stored, batch

from rig.app import DEAD_KEY, MAIN, RETRY_COUNT, Verification
from rig.process import wait_for


@pytest.fixture
def dead(world, app):
    """Three dead letters, in this order, and no worker."""
    worker, bodies = (
        world.start(),
        [Verification("c1", "张三").body, Verification("c2", "a\x1b[2Jb").body, b"not json"],
    )
    for count, body in enumerate(bodies, 1):
        app.publish(body, headers={RETRY_COUNT: 3})
        letters = world.wait_for_dead(count)
    worker.stop()
    return letters


def listed(world, *filters):
    return [row["certify_id"] for row in world.json("dlq", "list", *filters)]


def test_list_filters_and_shows_no_material(world, app, dead):
    app.sql("UPDATE identity_uploader_held SET held_at = '2020-01-01 12:00Z' WHERE certify_id = 'c1'")
    assert listed(world) == ["c1", "c2", None]
    assert listed(world, "--reason", "row_missing") == ["c1", "c2"]
    assert listed(world, "--username", "张三") == listed(world, "--until", "2020-01-02") == ["c1"]
    assert listed(world, "--since", "1h") == listed(world, "--since", "2020-01-01T20:00:01+08:00") == ["c2", None]

    table = world.run("dlq", "list").stdout + world.run("dlq", "show", dead[0].id).stdout
    assert b"\x1b" not in table and b"FEATURE_FACE" not in table
    assert world.run("dlq", "show", dead[0].id, "--body").stdout == dead[0].body


def test_replay_sends_only_what_is_chosen_with_a_fresh_count(world, app, dead):
    world.run("dlq", "replay", status=2)
    world.run("dlq", "replay", "--reason", "row_mising", status=2)
    assert b"{999}" in world.run("dlq", "replay", dead[0].id, 999, status=1).stderr
    assert len(world.json("dlq", "replay", "--all", "--dry-run")) == 3
    assert app.depth() == 0

    assert world.json("dlq", "replay", dead[0].id) == [{"sent": 1, "refused": 0}]
    _, properties, body = app.channel.basic_get(MAIN, auto_ack=True)
    assert body == dead[0].body and RETRY_COUNT not in properties.headers
    assert listed(world) == ["c2", None]


def test_discard_asks_first(world, dead):
    world.run("dlq", "discard", "--all", status=2)
    world.run("dlq", "discard", "--all", stdin=b"n\n", status=1)
    assert len(listed(world)) == 3
    world.run("dlq", "discard", "--reason", "not_json", stdin=b"y\n")
    assert world.json("dlq", "discard", "--all", "--yes") == [{"discarded": 2}]


def test_what_dies_again_during_its_replay_is_still_kept(world, app):
    world.start()
    app.flood(b"not json %d" % number for number in range(500))
    before = {letter.body for letter in world.wait_for_dead(500)}

    assert world.json("dlq", "replay", "--all") == [{"sent": 500, "refused": 0}]
    assert {letter.body for letter in world.wait_for_dead(500)} == before


def test_a_replay_killed_halfway_loses_nothing(world, app):
    world.stand_ins()
    world.start()
    app.add_rows(many := batch(200))
    for one in many:
        app.publish(one.body, key=DEAD_KEY)
    world.wait_for_dead(200)
    replay = world.spawn("dlq", "replay", "--all", "--rate", 20)
    wait_for("progress", app.urls)
    replay.kill()

    assert world.held("dead")
    world.run("dlq", "replay", "--all")
    world.wait_until_stored(*many)


def test_replace_asks_and_then_prefers_the_dead_letter(world, app):
    world.start()
    app.send(first := Verification("c1"))
    as_spring_stored(world, old := Verification("c2"), world.stores)
    world.wait_until_stored(first)
    rivals = [Verification("c1", variant=1), Verification("c2", variant=1)]
    app.flood(rival.body for rival in rivals)
    world.wait_for_dead(2)

    world.run("dlq", "replay", "--all", "--replace", status=2)
    assert world.in_every_store(first) and world.in_every_store(old)
    world.run("dlq", "replay", "--all", "--replace", "--yes")
    world.wait_until_stored(*rivals)
    world.run("verify")


def test_what_another_program_wrote_carries_no_face_into_the_log_or_a_listing(world, app):
    worker, one = world.start(), Verification("c1", size=3000)
    quote = f"JsonParseException: Unexpected end at [Source: (String){one.material.decode()}]"
    fields = json.loads(one.body)
    for changes in ({"lastError": quote}, {"lastError": one.face[7:]}, {"username": one.face[:600]}):
        app.publish(json.dumps(fields | changes | {"certifyId": str(hash(str(changes)))}).encode(), key=DEAD_KEY)
    ours = {f"x-identity-material-{name}": one.face for name in ("error", "reason")}
    app.publish(one.body, key=DEAD_KEY, headers=ours | {one.face[:255]: 1}, message_id=one.face[:255])
    app.publish(json.dumps(fields | {"certifyId": one.face[:300]}).encode())
    dead = world.wait_for_dead(5)
    app.sql("UPDATE identity_uploader_held SET (reason, last_error) = (%s, %s) WHERE id = %s", quote, quote, dead[0].id)
    app.sql("INSERT INTO mq_message (last_error, due_at) VALUES (%s, 'infinity')", quote)
    app.sql("INSERT INTO identity_verification VALUES (0, 'li', 'c1', %s)", "data:image/jpeg;base64," + one.face[:400])

    commands = [["status"], ["show", "c1"], ["dlq", "list"], *(["dlq", "show", letter.id] for letter in dead)]
    said = worker.log + "".join(
        world.run(*command, status=int(command[0] == "show")).stdout.decode() for command in commands
    )
    assert not any(one.face[start : start + 16] in said for start in range(2900))
    assert "JsonParseException: Unexpected end at" in worker.log
    assert one.face.encode() in world.run("dlq", "show", dead[1].id, "--body").stdout
