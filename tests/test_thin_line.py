"""Slow is not down: the stores, the broker or PostgreSQL are across a thin line, or a store throttles."""

import pytest
from support import batch

from rig.app import Verification
from rig.process import wait_for
from rig.proxy import Line


def test_a_backlog_crosses_the_line_once_and_the_stores_keep_in_step(world, app):
    stores, line, many = world.stand_ins(), Line(8), batch(12, size=700_000)
    world.put_behind(line)
    world.settings["upload"]["timeout_ms"] = 4000
    worker = world.start()
    app.send(*many)

    world.wait_until_stored(*many)
    assert line.carried < 1.02 * sum(2 * one.size for one in many)
    assert [set(store.puts.values()) for store in stores] == [{1}, {1}]
    assert 1 <= worker.metric('upload_limit{store="cos"}') <= 4
    assert 1 <= worker.log.count("the line limits the rate") <= 2
    assert "outage" not in worker.log and worker.count("retried") == 0


def test_uploads_that_starve_when_the_line_falls_are_sent_again_and_are_no_outage(world, app):
    stores, line, many = world.stand_ins(), Line(), batch(450, size=100_000)
    world.put_behind(line)
    world.settings["upload"]["timeout_ms"] = 4000
    for store in stores:
        store.delay = 0.3
    worker = world.start()
    app.send(*many[:400])
    wait_for("a high rate", lambda: worker.metric('upload_limit{store="cos"}') >= 24 and app.urls() > 64)
    line.mbit = 4
    # On a busy machine, the backlog may be gone by now.
    app.send(*many[400:])

    wait_for("the limit to fall", lambda: worker.metric('upload_limit{store="cos"}') < 8)
    worker.wait_for_count("stored", worker.count("stored") + 3)
    line.mbit = None
    world.wait_until_stored(*many)
    assert "outage" not in worker.log and worker.count("retried") == 0


def start_long_upload(world):
    """It takes six seconds, and a lease lasts for two and a half."""
    world.stand_ins(["s3"])
    world.put_behind(line := Line(4))
    world.settings["upload"]["timeout_ms"], world.settings["postgres"]["timeout_ms"] = 1500, 1000
    worker, one = world.start(), Verification("c1", size=3_000_000)
    world.app.send(one)
    wait_for("the first lease to be over", lambda: line.carried > 1_500_000)
    return worker, one


def test_an_upload_that_makes_progress_outlasts_its_timeout_under_a_valid_lease(world, app):
    worker, one = start_long_upload(world)

    assert app.value("SELECT busy_until > now() FROM identity_uploader_ledger")
    world.wait_until_stored(one)
    assert worker.metric('upload_errors_total{store="cos"}') == 0


def test_an_erase_ends_a_long_upload(world):
    worker, one = start_long_upload(world)
    world.run("erase", "--certify-id", "c1", "--yes")

    worker.wait_for_count("erased", 1)
    assert world.stores[0].get(one.key) is None and not world.stores[0].puts


def test_a_fast_store_is_not_held_to_the_pace_of_a_slow_one(world, app):
    (fast, slow), line, many = world.stand_ins(), Line(0.5), batch(150, size=50_000)
    world.put_behind(line, 1)
    worker = world.start()
    app.send(*many)

    worker.wait_for_count("stored", 150)
    assert len(slow.puts) < 50
    line.mbit = None
    world.wait_until_stored(*many)
    assert set(fast.puts.values()) == set(slow.puts.values()) == {1}
    assert "outage" not in worker.log


@pytest.mark.parametrize("limit", [1, 4])
def test_a_store_that_throttles_is_asked_less_and_costs_no_attempt(world, app, limit):
    stores, many = world.stand_ins(), batch(400)
    worker = world.start()
    for store in stores:
        store.delay, store.takes_at_once = 0.02, limit
    app.send(*many)

    world.wait_until_stored(*many)
    assert all(0 < store.throttled < len(many) / 2 for store in stores), [store.throttled for store in stores]
    assert "outage" not in worker.log and worker.count("retried") == 0


def test_a_probe_waits_out_throttling(world):
    (store,) = world.stand_ins(["s3"])
    store.mode = "slow down"
    check = world.spawn("check")
    wait_for("some refusals", lambda: store.throttled >= 3)
    store.mode = "ok"

    assert check.child.wait(60) == 0


def test_a_pause_does_not_wait_for_what_is_prefetched_to_cross_the_line(world, app):
    world.stand_ins()
    world.proxy_broker(down=(line := Line(4)))
    database, worker = world.proxy_database(), world.start()
    app.send(*batch(48, size=1_000_000))
    worker.wait_for_count("stored", 1)
    database.refusing = True
    database.cut()

    worker.wait_until_idle("paused: PostgreSQL")
    assert line.carried < 20_000_000


def test_a_delivery_may_take_longer_than_two_heartbeats_and_then_fewer_are_prefetched(world, app):
    world.stand_ins()
    world.proxy_broker(down=(line := Line(1)))
    world.declare()
    app.send(*(many := [Verification("large", size=2_800_000), *batch(5, size=500_000)]))
    worker = world.start()

    worker.wait_for_log("prefetch=2")
    line.mbit = None
    world.wait_until_stored(*many)
    assert "outage" not in worker.log and worker.count("duplicate") == 0


def test_a_delivery_that_outlasts_the_brokers_patience_comes_again_alone(world, app):
    world.stand_ins()
    world.proxy_broker(down=(line := Line(2.4)))
    world.settings["rabbitmq"]["queue_type"] = "quorum"
    world.start().stop()
    app.send(*(many := [Verification("large", size=15_000_000), *batch(150)]))
    worker = world.start()

    worker.wait_for_log("prefetch=1\n")
    line.mbit = None
    world.wait_until_stored(*many)
    assert worker.log.count("outage began service=rabbitmq") == 1 and worker.log.count("prefetch=") > 2
    assert worker.count("retried") == 0


def test_a_message_may_take_longer_than_the_timeout_to_reach_postgres_and_to_come_back(world, app):
    world.proxy_database(Line(4), Line(4))
    world.settings["postgres"]["timeout_ms"] = 1000
    world.declare()
    app.send(*(many := [Verification("large", size=1_500_000), *batch(3)]))

    assert world.json("backlog", "park") == [{"parked": 4}]
    world.run("backlog", "process")
    assert all(map(world.is_stored, many))


def test_an_outbox_row_stays_with_its_sender_for_as_long_as_it_takes_to_publish(world, app):
    world.proxy_broker(up=(line := Line(1)))
    (file := world.folder / "message.json").write_bytes(Verification("c1", size=8_000_000).body)
    command = world.spawn("publish", file)

    renewed = "SELECT count(*) FROM identity_uploader_outbox WHERE due_at > create_time + interval '35 s'"
    wait_for("the renewal", lambda: line.carried > 100_000 and app.value(renewed))
    line.mbit = None
    assert (command.child.wait(60), app.depth()) == (0, 1)


def test_postgres_freezing_amid_a_long_transfer_is_noticed_and_the_message_is_kept_later(world, app):
    proxy = world.proxy_database(up=(line := Line(4)))
    world.settings["postgres"]["timeout_ms"] = 1000
    worker, body = world.start(), Verification("c1", size=5_000_000).body[:-9]
    app.publish(body)
    wait_for("the transfer", lambda: line.carried > 300_000)
    proxy.abandon()
    line.mbit = None

    assert world.wait_for_dead()[0].body == body
    assert "outage began service=postgres" in worker.log
