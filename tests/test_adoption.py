"""An `mq_message` that the application made is left alone until an operator adopts it."""

import json

import pytest
from support import check_rows, use_plain_role

from rig.app import EXCHANGE, MAIN_KEY, Verification
from rig.process import free_port, wait_for


def create(app, key="varchar(255) PRIMARY KEY", content="text", status="integer", more=""):
    app.sql(f"""CREATE TABLE mq_message (message_id {key}, content {content}, to_exchange varchar(255),
                routing_key varchar(255), class_type varchar(255), message_status {status},
                create_time timestamp(6), update_time timestamp(6) {more})""")


def whole(app):
    """Its rows, with their versions, and its definition."""
    return [
        app.sql("SELECT xmin::text, * FROM mq_message ORDER BY message_id"),
        app.sql("SELECT * FROM information_schema.columns WHERE table_name = 'mq_message' ORDER BY column_name"),
        app.sql("SELECT indexdef FROM pg_indexes WHERE tablename = 'mq_message'"),
    ]


@pytest.fixture
def orders(app):
    """Four old orders in the application's table, and the queue that they were for."""
    create(app, content="text NOT NULL")
    app.sql("""INSERT INTO mq_message SELECT n, '{"username":"user","order":1}', 'amq.direct', 'orders', NULL, n,
                      '2020-01-01', '2020-01-01' FROM generate_series(0, 3) n""")
    queue = app.channel.queue_declare("", exclusive=True).method.queue
    app.channel.queue_bind(queue, "amq.direct", "orders")
    return queue


def test_until_then_it_is_untouched_and_all_else_works(world, app, orders):
    before = whole(app)
    assert "not relayed" in check_rows(world, 0)["postgres outbox"]["detail"]
    app.sql(world.run("migrate", "--print").stdout.decode())
    app.add_rows(both := [Verification("c1"), Verification("c2", "other")])
    world.settings["rabbitmq"]["url"] = world.stack.broker.url_at(free_port())
    assert world.json("publish", stdin=b"\n".join(one.body for one in both))[0]["waiting_in_outbox"] == 2
    assert world.json("erase", "--username", "other", "--yes", status=1)[0]["messages_deleted"] == 1
    world.settings["rabbitmq"]["url"] = world.stack.broker.url
    worker = world.start()

    world.wait_until_stored(both[0])
    world.run("erase", "--username", "user", "--yes")
    assert world.json("status")[0]["outbox"]["new"] == 0
    assert worker.log.count("its rows are not relayed") == 1 and "ERROR" not in worker.log
    assert (whole(app), app.depth(orders)) == (before, 0)


def test_a_role_with_no_right_to_it_works_too(world, app, orders):
    role = use_plain_role(world)
    app.sql(f"GRANT ALL ON SCHEMA public TO {role}; GRANT ALL ON identity_verification TO {role}")
    app.add_rows([Verification("c1")])
    world.run("check")
    assert world.json("erase", "--username", "user", "--yes")[0]["out_of_reach"][0]["place"] == "mq_message"
    assert b"permission denied" in world.run("outbox", "adopt", "mq_message", "--yes", status=1).stderr


def test_erase_reports_material_in_it_and_leaves_that(world, app, orders):
    app.sql("INSERT INTO mq_message (message_id, content) VALUES ('face', %s)", Verification("c1").body.decode())
    before = whole(app)

    (remaining,) = world.json("erase", "--username", "user", "--yes", status=1)[0]["remaining"]
    assert (remaining["store"], remaining["key"], whole(app)) == ("mq_message", "face", before)


def test_adoption_shows_what_it_would_send_and_delete_and_asks(world, app, orders):
    world.start()
    before = whole(app)
    (plan,) = world.json("outbox", "adopt", "mq_message", "--dry-run")
    assert [plan[name] for name in ("rows_to_send_and_clear", "rows_to_delete_now")] == [3, 1]
    assert {(each["to_exchange"], each["routing_key"]) for each in plan["destinations"]} == {("amq.direct", "orders")}
    assert b"amq.direct" in world.run("outbox", "adopt", "mq_message", stdin=b"n\n", status=1).stdout
    world.run("outbox", "adopt", "mq_message", status=2)
    world.run("outbox", "adopt", "--yes", status=2)
    assert whole(app) == before

    world.run("outbox", "adopt", "mq_message", stdin=b"y\n")
    wait_for("the orders", lambda: app.depth(orders) == 3)
    assert b"relayed already" in world.run("outbox", "adopt", "mq_message").stderr


@pytest.mark.parametrize(
    ("key", "content", "status"),
    [
        ("char(32) PRIMARY KEY", "text NOT NULL", "smallint"),
        ("uuid PRIMARY KEY", "jsonb", "integer NOT NULL"),
        ("bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY", "bytea", "bigint"),
        ("varchar(255) NOT NULL UNIQUE", "json", "numeric(1)"),
    ],
)
def test_the_types_that_an_orm_chooses_are_relayed_and_erased(world, app, key, content, status):
    create(app, key, content, status)
    world.run("outbox", "adopt", "mq_message", "--yes")
    app.add_rows([one := Verification("c1", "张三")])
    value = "convert_to(%s, 'UTF8')" if content == "bytea" else f"%s::{content.split()[0]}"
    for each, routing_key in ((one, MAIN_KEY), (Verification("c2", "li"), "unbound")):
        statement = f"INSERT INTO mq_message (content, to_exchange, routing_key) VALUES ({value}, %s, %s)"
        app.sql(statement, each.body.decode(), EXCHANGE, routing_key)
    world.run("check")
    world.start()

    world.wait_until_stored(one)
    rows = "SELECT message_status, content IS NULL FROM mq_message ORDER BY 1"
    wait_for("both results", lambda: app.sql(rows) == [(2, False), (3, True)])
    assert json.loads(world.run("--json", "erase", "--username", "li", "--yes").stdout)["messages_deleted"] == 1


@pytest.mark.parametrize(
    ("columns", "named"),
    [
        ({"content": "oid"}, "content is oid"),
        ({"status": "varchar(20)"}, "message_status is character varying"),
        ({"key": "text"}, "message_id must be the primary key"),
        ({"more": ", attempts text"}, "the name attempts"),
    ],
)
def test_a_column_that_cannot_be_relayed_is_named(world, app, columns, named):
    create(app, **columns)
    before = whole(app)
    assert named.encode() in world.run("outbox", "adopt", "mq_message", "--yes", status=1).stderr
    world.start()
    app.send(one := Verification("c1"))

    world.wait_until_stored(one)
    assert whole(app) == before


def test_a_table_that_the_application_makes_anew_is_its_own_again(world, app):
    worker = world.start()
    with app.db.transaction():
        app.sql("DROP TABLE mq_message")
        create(app)
    worker.wait_for_log("its rows are not relayed")


@pytest.mark.parametrize("rows", [0, 1])
def test_a_constraint_in_the_relays_way_is_found_with_no_row_due(world, app, rows):
    create(app, more=", last_error text, CONSTRAINT has_content CHECK (content IS NOT NULL)")
    app.sql(f"INSERT INTO mq_message (message_id, content, message_status) SELECT 'm', '', 3 LIMIT {rows}")

    assert world.json("outbox", "adopt", "mq_message", "--dry-run")[0]["columns_to_overwrite"] == ["last_error"]
    assert b"has_content" in world.run("outbox", "adopt", "mq_message", "--yes", status=1).stderr
