"""The outbox's relay, and `publish`."""

import json

import pytest
from support import batch

from rig.app import EXCHANGE, Verification
from rig.process import free_port, wait_for


def insert(app, *bodies):
    app.sql("INSERT INTO mq_message (content) SELECT unnest(%s::text[])", [body.decode() for body in bodies])


def statuses(app):
    return dict(app.sql("SELECT message_status, count(*) FROM mq_message GROUP BY 1"))


@pytest.fixture
def no_stores(world):
    """With the stores down, what is relayed stays in the queue."""
    for store in world.stand_ins():
        store.mode = "503"
    world.run("migrate")
    world.declare()


def test_content_alone_is_enough_and_is_cleared_on_arrival(world, app):
    world.start()
    app.add_rows([one := Verification("c1", "张三")])
    insert(app, one.body)

    world.wait_until_stored(one)
    wait_for("status 3", lambda: app.sql("SELECT message_status, content FROM mq_message") == [(3, None)])


def test_a_row_travels_as_spring_would_send_it(world, app, no_stores):
    world.settings["outbox"]["class_type"] = "com.example.Default"
    queue = app.channel.queue_declare("", exclusive=True).method.queue
    app.channel.queue_bind(queue, "amq.direct", "other")
    statement = """INSERT INTO mq_message (message_id, content, to_exchange, routing_key, class_type)
                   VALUES (%s, '{}', 'amq.direct', 'other', %s)"""
    app.sql(statement, "short", None)
    app.sql(statement, "f" * 32, "com.example.Own")
    world.start(wait=False)

    wait_for("both", lambda: statuses(app) == {3: 2})
    sent = [app.channel.basic_get(queue, auto_ack=True)[1] for _ in range(2)]
    assert {(each.message_id, each.headers["__TypeId__"], each.content_type, each.delivery_mode) for each in sent} == {
        ("short", "com.example.Default", "application/json", 2),
        ("f" * 32, "com.example.Own", "application/json", 2),
    }


def test_bad_rows_hold_up_no_other_and_instances_send_each_row_once(world, app, no_stores):
    app.sql("""INSERT INTO mq_message (content, to_exchange, routing_key)
               SELECT '{}', CASE n % 500 WHEN 1 THEN 'missing' END,
                            CASE n % 500 WHEN 2 THEN 'unbound' WHEN 3 THEN repeat('张', 100) END
               FROM generate_series(1, 5000) n""")
    for _ in range(3):
        world.start(wait=False)

    wait_for("each row's fate", lambda: statuses(app) == {2: 30, 3: 4970})
    assert app.depth() == 4970
    errors = " ".join(
        error for (error,) in app.sql("SELECT DISTINCT last_error FROM mq_message WHERE content IS NOT NULL")
    )
    assert all(cause in errors for cause in ("no exchange 'missing'", "no queue is bound", "over 255 bytes"))

    queue = app.channel.queue_declare("", exclusive=True).method.queue
    app.channel.queue_bind(queue, EXCHANGE, "unbound")
    wait_for("the scan to send them again", lambda: app.depth(queue) == 10)


def test_refusals_amid_a_burst_harm_neither_the_process_nor_other_rows(world, app, no_stores):
    # Each refusal closes the channel while later messages are still being sent.
    app.sql("""INSERT INTO mq_message (content, to_exchange)
               SELECT '{}', CASE WHEN n % 41 > 0 THEN 'missing' || n % 41 END FROM generate_series(1, 4100) n""")
    worker = world.start(wait=False)

    worker.wait_until("each row's fate", lambda: statuses(app).get(3) == 100 and not statuses(app).get(0))
    refusals = "SELECT count(DISTINCT last_error) FROM mq_message WHERE last_error LIKE '%no exchange%'"
    worker.wait_until("each exchange's refusal", lambda: app.value(refusals) == 40)


def test_rows_wait_while_the_broker_is_down_or_the_queue_is_deep(world, app, no_stores):
    world.settings["outbox"]["max_queue_depth"] = 30
    proxy = world.proxy_broker()
    proxy.refusing = True
    insert(app, *[b"{}"] * 50)
    world.start(wait=False).wait_for_log("outage began job=relay")
    assert statuses(app) == {0: 50}

    proxy.refusing = False
    wait_for("the queue to fill", lambda: statuses(app) == {0: 20, 3: 30})
    assert app.channel.queue_purge("eisland.identity.material.upload.queue").method.message_count == 30
    wait_for("the rest", lambda: statuses(app) == {3: 50})


def test_only_old_arrived_records_are_deleted(world, app, no_stores):
    app.sql("""INSERT INTO mq_message (message_status, routing_key, update_time) VALUES
               (3, 'old', now() - interval '8 days'), (3, 'new', now() - interval '6 days'),
               (2, 'unsent', now() - interval '8 days')""")
    world.start(wait=False)
    wait_for(
        "the sweep",
        lambda: app.sql("SELECT routing_key FROM mq_message ORDER BY 1") == [("new",), ("unsent",)],
    )


def test_publish_needs_no_worker_and_reports_bad_lines(world, app):
    app.add_rows(good := batch(3))
    lines = [
        b"\xef\xbb\xbf" + good[0].body,
        b"",
        b"{oops",
        good[1].body,
        b'{"username":"u"}',
        b"\xff",
        good[2].body,
    ]
    result = world.run("--json", "publish", stdin=b"\r\n".join(lines), status=1)

    assert json.loads(result.stdout) == {"arrived": 3, "waiting_in_outbox": 0, "bad_lines": 3}
    reports = result.stderr.decode().splitlines()
    for report, (line, cause) in zip(
        reports, [(3, "not a JSON object"), (5, "certifyId is missing"), (6, "UTF-8")], strict=True
    ):
        assert f"line={line} " in report and cause in report
    world.start()
    world.wait_until_stored(*good)


def test_publish_takes_an_array_and_names_its_bad_items(world, app):
    app.add_rows(good := batch(3))
    text = json.dumps(
        [json.loads(good[0].body), {"username": "]"}, *(json.loads(one.body) for one in good[1:])], indent=2
    )
    result = world.run("--json", "publish", stdin=text.encode("utf-8-sig"), status=1)
    assert json.loads(result.stdout) == {"arrived": 3, "waiting_in_outbox": 0, "bad_lines": 1}
    assert b"line=8 item=2 " in result.stderr
    assert b"cut off, or its item 4" in world.run("publish", stdin=text[:-9].encode(), status=1).stderr
    world.start()
    world.wait_until_stored(*good)


def test_publish_takes_one_pretty_printed_message_while_the_broker_is_down(world, app):
    app.add_rows([one := Verification("c1", "张三")])
    file = world.folder / "message.json"
    file.write_text(json.dumps(json.loads(one.body), indent=2, ensure_ascii=False), "utf-8-sig", newline="\r\n")
    world.settings["rabbitmq"]["url"] = world.stack.broker.url_at(free_port())

    assert world.json("publish", file, "--rate", 5) == [{"arrived": 0, "waiting_in_outbox": 1, "bad_lines": 0}]
    world.settings["rabbitmq"]["url"] = world.stack.broker.url
    world.start()
    world.wait_until_stored(one)
