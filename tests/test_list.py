"""`list`: what has become of each verification."""

import re

import pytest
from support import as_spring_stored, check_rows, read_statistic, store_all

from rig.app import DEAD_KEY, Verification

STATES = ["dead", "erased", "expired", "missing", "owed", "parked", "retrying", "stored"]


def listed(world, *options):
    return [line["certify_id"] for line in world.json("list", *options)]


def test_each_state_and_each_filter(world, app):
    """Each id is the name of its state, or starts with it."""
    app.sql("ALTER TABLE identity_verification ADD created_at timestamptz DEFAULT now()")
    store_all(
        world, *(Verification(name, "张三") for name in ("stored", "stored-rowless", "owed", "erased", "expired"))
    )
    as_spring_stored(world, Verification("stored-spring", "li"), world.stores)
    app.add_rows(Verification(name, "li") for name in ("missing", "parked", "retrying"))
    worker = world.start()
    for one in (Verification("dead", "li"), Verification("retrying", "li"), Verification("stored", "张三", variant=1)):
        app.publish(one.body, key=DEAD_KEY)
    world.wait_for_dead(3)
    worker.stop()
    app.publish(Verification("parked", "li").body)
    world.run("backlog", "park")
    app.sql("""
        DELETE FROM identity_verification WHERE certify_id = 'stored-rowless';
        UPDATE identity_uploader_held SET state = 'retrying' WHERE certify_id = 'retrying';
        INSERT INTO identity_uploader_owed (certify_id, store, due_at) VALUES ('owed', 'oss', now());
        UPDATE identity_uploader_ledger SET claimed_at = now() - interval '9 d' WHERE certify_id = 'expired';
        UPDATE identity_uploader_ledger SET claimed_at = now() - interval '3 d' WHERE certify_id = 'owed';
        UPDATE identity_verification SET created_at = now() - interval '3 d'
            WHERE certify_id IN ('missing', 'erased', 'parked', 'stored', 'stored-spring')""")
    world.settings["retention"] = {"material_days": 5}
    world.run("expire", "--yes")
    world.run("erase", "--certify-id", "erased", "--yes")
    world.settings["rabbitmq"] = {}

    lines = world.json("list")
    everyone = [*STATES, "stored-rowless", "stored-spring"]
    assert [(line["certify_id"], line["state"]) for line in lines] == [(id, id.split("-")[0]) for id in everyone]
    assert (lines[-3]["stores"], lines[-3]["url"]) == (["cos", "oss"], app.url(Verification("stored")))
    assert (lines[0]["username"], lines[0]["reason"]) == ("li", "unknown")
    old = ["erased", "missing", "owed", "stored-spring"]
    for state in STATES:
        own = [id for id in everyone if id.startswith(state)]
        assert listed(world, "--state", state) == own
        assert listed(world, "--state", state, "--until", "1d") == [id for id in own if id in old]
        assert listed(world, "--state", state, "--since", "1d") == [id for id in own if id not in old]
        with_missing = [id for id in everyone if id.startswith((state, "missing"))]
        assert listed(world, "--state", f"{state},missing") == with_missing
        assert listed(world, "--state", f"{state},missing", "--until", "1d") == [id for id in with_missing if id in old]
    assert listed(world, "--since", "4d", "--until", "2d") == old
    assert listed(world, "--username", "li") == ["dead", "missing", "parked", "retrying", "stored-spring"]
    assert listed(world, "--username", "张三", "--state", "stored,owed") == ["owed", "stored", "stored-rowless"]
    app.sql("UPDATE identity_uploader_ledger SET stores = '{}' WHERE certify_id = 'stored'")  # As `retire` leaves it.
    assert listed(world, "--state", "missing") == ["missing", "stored"]
    app.sql("UPDATE identity_uploader_ledger SET state = 'claimed', stores = '{}' WHERE certify_id = 'stored-rowless'")
    assert listed(world, "--state", "missing") == ["missing", "stored", "stored-rowless"]
    assert b"no verification matches" in world.run("list", "--username", "' OR ''='").stderr


def test_a_long_list_has_each_id_once_whatever_its_type(world, app):
    app.sql("""ALTER TABLE identity_verification ALTER certify_id TYPE bigint USING certify_id::bigint;
               INSERT INTO identity_verification (username, certify_id) SELECT 'u', generate_series(1, 20500)""")
    world.run("migrate")
    assert sorted(map(int, listed(world, "--state", "missing"))) == list(range(1, 20501))


def test_a_long_list_is_whole_when_rows_or_held_messages_share_an_id(world, app):
    app.sql("""ALTER TABLE identity_verification DROP CONSTRAINT identity_verification_certify_id_key;
               CREATE INDEX ON identity_verification (certify_id);
               INSERT INTO identity_verification (username, certify_id)
               SELECT 'u', 'row' || greatest(n, 2) FROM generate_series(1, 20500) n""")
    world.run("migrate")
    app.sql("""INSERT INTO identity_uploader_held (state, fingerprint, certify_id, retry_count, envelope, body)
               SELECT 'dead', int4send(n), 'dead' || greatest(n, 2), 0, '{}', '' FROM generate_series(1, 20500) n""")
    for state, prefix in [("missing", "row"), ("dead", "dead")]:
        assert sorted(listed(world, "--state", state)) == sorted(f"{prefix}{n}" for n in range(2, 20501))


def test_a_row_that_was_created_before_1970_goes_by_its_update(world, app):
    app.sql("ALTER TABLE identity_verification ADD created_at timestamptz DEFAULT '1970-01-01 00:00+08'")
    app.add_rows([Verification("a")])
    world.run("migrate")
    assert listed(world, "--since", "1h") == ["a"]


def test_a_long_list_has_each_id_once_whatever_its_collation(world, app):
    app.sql("""ALTER TABLE identity_verification ALTER certify_id TYPE text COLLATE "und-x-icu";
               INSERT INTO identity_verification (username, certify_id)
               SELECT 'u', letter || n FROM generate_series(1, 11000) n, unnest('{a,B}'::text[]) letter""")
    world.run("migrate")
    app.sql("""INSERT INTO identity_uploader_ledger (certify_id, state)
               SELECT certify_id, 'erased' FROM identity_verification; TRUNCATE identity_verification""")
    ids = listed(world)
    assert len(ids) == len(set(ids)) == 22000
    scans = "SELECT seq_scan FROM pg_stat_user_tables WHERE relname = 'identity_uploader_ledger'"
    assert read_statistic(app, scans) < 100


@pytest.mark.parametrize("name_type", ["varchar(100)", "citext"])
def test_check_names_indexes_for_a_large_table_and_list_uses_each(world, app, name_type):
    app.sql(f"CREATE EXTENSION citext; ALTER TABLE identity_verification ALTER username TYPE {name_type}")
    world.run("migrate")
    assert check_rows(world, 0)["postgres list"]["result"] == "ok"
    app.sql("""INSERT INTO identity_verification (username, certify_id, material_info_url)
                   SELECT 'u' || n, n, CASE WHEN n > 2 THEN 'url' END FROM generate_series(1, 20000) n;
               INSERT INTO identity_uploader_ledger (certify_id, state, username, stores)
                   SELECT n, CASE n WHEN 2 THEN 'erased' ELSE 'stored' END, 'u' || n, '{cos}'
                   FROM generate_series(2, 20000) n;
               ALTER TABLE identity_verification SET (autovacuum_enabled = false)""")
    count_as_large = "UPDATE pg_class SET reltuples = 1e6 WHERE relname = 'identity_verification'"
    app.sql(count_as_large)
    for statement in re.findall("CREATE [^;]+", check_rows(world, 0)["postgres list"]["detail"]):
        app.sql(statement)
    app.sql("VACUUM ANALYZE")

    assert listed(world, "--state", "missing") == ["1"]
    assert listed(world, "--username", "u7") == ["7"]
    used = "SELECT count(*) FROM pg_stat_user_indexes WHERE indexrelname ~ 'uploader_list' AND idx_scan > 0"
    assert read_statistic(app, used) == 4
    app.sql(count_as_large)
    assert check_rows(world, 0)["postgres list"]["result"] == "ok"
