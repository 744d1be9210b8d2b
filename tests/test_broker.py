"""RabbitMQ's part: lost connections, alarms, foreign queues and quorum queues."""

import signal
import threading

import psutil
import pytest
from support import alarm, batch

from rig.app import DEAD, EXCHANGE, MAIN, MAIN_KEY, RETRY, RETRY_KEY, Verification
from rig.process import free_port, peak_megabytes, succeeds, wait_for


def test_a_result_from_a_dead_connection_acks_nothing_on_the_next(world, app):
    (store,) = world.stand_ins(["s3"])
    world.settings["worker"]["threads"] = 1
    proxy = world.proxy_broker()
    worker, (first, second) = world.start(), batch(2)
    store.hold.clear()
    app.send(first)
    wait_for("the upload", lambda: store.held)
    proxy.refusing = True
    proxy.cut()
    # The first delivery of the next connection is another message, under the same tag.
    wait_for("the message to return", lambda: app.channel.basic_get(MAIN, auto_ack=True)[0])
    app.send(second)
    proxy.refusing = False
    wait_for("the second delivery", lambda: app.consumers() and not app.depth())
    first_upload, store.hold = store.hold, threading.Event()
    first_upload.set()
    wait_for("the first to end, and the second to start", lambda: app.url(first) and store.held == 2)
    worker.kill()
    store.hold.set()

    wait_for("the second to return", lambda: app.depth() == 1)


def test_it_outlives_the_broker_and_logs_redeliveries(world, app):
    stores = world.stand_ins()
    worker, many = world.start(), batch(100)
    for store in stores:
        store.hold.clear()
    app.send(*many)
    wait_for("uploads", lambda: stores[0].held)
    app.disconnect()
    world.stack.broker.kill()
    worker.wait_until_idle("RabbitMQ is unavailable")
    for store in stores:
        store.hold.set()
    world.stack.broker.start()

    world.wait_until_stored(*many)
    worker.wait_for_log('redelivery certify_id="c0"')


def test_memory_stays_near_one_prefetch_through_reconnects(world, app):
    (store,) = world.stand_ins(["s3"])
    store.keep_bodies = False
    proxy = world.proxy_broker()
    worker, size = world.start(), 1_000_000
    before = psutil.Process(worker.pid).memory_info().rss
    store.hold.clear()
    app.send(*batch(48, size=size))
    for times in range(1, 6):
        worker.wait_for_log("consuming", count=times)
        wait_for("a full prefetch", lambda: not app.depth())
        proxy.cut()
    store.hold.set()

    world.wait_for_urls(48)
    assert peak_megabytes(worker.pid) * 1e6 < before + (48 + 32 + 25) * size


def test_a_frozen_broker_is_left_for_the_next_address(world, app):
    proxy = world.proxy_broker()
    broker = world.stack.broker
    world.settings["rabbitmq"]["url"] = [broker.url_at(free_port()), broker.url_at(proxy.port), broker.url]
    worker = world.start()
    proxy.freeze()
    app.send(one := Verification("c1"))

    world.wait_until_stored(one)
    assert "outage began service=rabbitmq" in worker.log


def test_a_deleted_queue_comes_back(world, app):
    worker = world.start()
    app.channel.queue_delete(MAIN)
    worker.wait_for_log("consuming", count=2)
    app.send(one := Verification("c1"))
    world.wait_until_stored(one)


def test_a_deleted_queue_is_consumed_again_even_if_the_broker_gave_no_notice(world, app):
    world.proxy_broker().down.loses = b"\x00\x3c\x00\x1e"  # The method basic.cancel.
    worker = world.start()
    app.channel.queue_delete(MAIN)
    world.declare()
    app.send(one := Verification("c1"))
    world.wait_until_stored(one)
    assert worker.log.count("consuming") == 2


def test_deleted_bindings_come_back(world, app):
    world.start()
    app.channel.queue_unbind(RETRY, EXCHANGE, RETRY_KEY)
    app.publish(Verification("no-row").body)
    assert world.wait_for_dead()[0].retry_count == 4

    app.channel.queue_unbind(MAIN, EXCHANGE, MAIN_KEY)
    app.add_rows([one := Verification("c1")])
    wait_for("the main binding", lambda: succeeds(lambda: app.publish(one.body), Exception), every=0.5)
    world.wait_until_stored(one)


def test_under_an_alarm_successes_are_acked_and_shutdown_is_bounded(world, app):
    world.stand_ins()
    world.declare()
    world.settings["worker"]["shutdown_grace_ms"] = 1000
    app.publish(b"not json")
    app.send(*batch(300))
    with alarm(world.stack.broker):
        worker = world.start()
        worker.wait_for_log("RabbitMQ blocks publishing")
        worker.wait_for_count("stored", 300)
        assert worker.stop() == 0
        wait_for("the one unsafe message to return", lambda: app.depth() == 1)

    world.start()
    assert world.wait_for_dead()[0].body == b"not json"


def test_under_an_alarm_failures_do_not_fill_the_prefetch(world, app):
    world.stand_ins()
    world.declare()
    world.settings["worker"]["threads"] = 4
    app.flood(b"not json %d" % number for number in range(30))
    late = batch(30, "late")
    app.flood(one.body for one in late)
    app.send(*batch(50))
    with alarm(world.stack.broker):
        world.start().wait_for_count("stored", 50)
        app.add_rows(late)

    world.wait_until_stored(*late)
    world.wait_for_dead(30)


def test_a_copy_that_an_alarm_held_back_is_sent_once(world, app):
    world.declare()
    app.publish(b"not json")
    with alarm(world.stack.broker):
        worker = world.start()
        worker.wait_for_log("RabbitMQ blocks publishing")

    worker.wait_for_count("dead", 1)
    assert worker.count("requeued") == 0


def test_queues_with_other_arguments_are_named_and_left_alone(world, app):
    app.declare(5000)
    app.send(one := Verification("c1"))

    error = world.run("run", status=2).stderr.decode()
    assert all(part in error for part in ("x-message-ttl", "'200'", "'5000'", RETRY, "declare = false"))
    assert app.depth() == 1
    world.settings["rabbitmq"]["declare"] = False
    world.start()
    world.wait_until_stored(one)


def test_so_is_a_queue_that_gets_other_arguments_while_it_runs(world, app):
    worker = world.start()
    worker.signal_all(signal.SIGSTOP)
    app.channel.queue_delete(RETRY)
    app.declare(5000)
    worker.signal_all(signal.SIGCONT)

    assert worker.child.wait(60) == 2
    assert "x-message-ttl" in worker.log


class TestQuorumQueues:
    @pytest.fixture(autouse=True)
    def quorum(self, world):
        world.settings["rabbitmq"] |= {"queue_type": "quorum", "delivery_limit": 2}

    def test_two_instances_share_the_work_and_retries_expire(self, world, app):
        stores = world.stand_ins()
        workers, many = [world.start(), world.start()], batch(400)
        app.send(*many)
        app.publish(Verification("no-row").body)

        world.wait_until_stored(*many)
        assert world.wait_for_dead()[0].retry_count == 4
        assert all(worker.count("stored") for worker in workers)
        assert set(stores[0].puts.values()) == {1}
        arguments = world.stack.broker.ctl("list_queues", "name", "arguments")
        assert (arguments.count('"quorum"'), arguments.count("at-least-once")) == (3, 2)

    def test_the_delivery_limit_ends_in_a_dead_letter_that_is_never_dropped(self, world, app):
        assert world.start().stop() == 0
        app.send(one := Verification("c1"))
        for queue, times in ((MAIN, 3), (DEAD, 25)):
            for _ in range(times):
                channel = app.channel.connection.channel()
                wait_for("a delivery", lambda: channel.basic_get(queue)[0])  # noqa: B023
                channel.close()

        world.start()
        (letter,) = world.wait_for_dead()
        assert (letter.body, letter.reason) == (one.body, "delivery_limit")
