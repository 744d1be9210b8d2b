"""`check`, `status`, `show`, `fetch`, `verify` and `migrate`."""

import hashlib
import subprocess

from support import as_spring_stored, batch, failures, limit_rights, use_plain_role

from rig.app import MAIN, Verification
from rig.process import free_port, succeeds


def test_check_passes_before_the_first_run_and_changes_nothing(world, app):
    checks = {row["check"]: row["result"] for row in world.json("check")}

    assert {checks[f"oss {what}"] for what in ("write", "read", "delete", "privacy", "clock")} == {"ok"}
    assert checks["oss encryption"] == "note"
    assert app.value("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == 1
    assert not succeeds(app.depth, Exception)
    assert world.stores[0].s3.list_objects_v2(Bucket=world.name)["KeyCount"] == 0


def test_check_reports_every_failure_with_its_fix_in_one_pass(world, app):
    app.declare(5000)
    app.sql("ALTER TABLE identity_verification DROP CONSTRAINT identity_verification_certify_id_key")
    app.sql("ALTER TABLE identity_verification ALTER material_info_url TYPE varchar(100)")
    use_plain_role(world)
    limit_rights(world, 0, "s3:PutObject")
    world.settings["store"][1]["secret_key"] = "wrong"

    hints = {
        "rabbitmq retry queue": "retry.delay_ms",
        "postgres own tables": "migrate --print",
        "postgres columns": "varchar(500)",
        "postgres rights": "GRANT",
        "postgres index": "CREATE INDEX",
        "cos read": "rights",
        "cos delete": "erase",
        "oss write": "secret_key",
    }
    found = failures(world)
    assert [*found] == [*hints]
    assert all(hint in found[check] for check, hint in hints.items())


def test_check_finds_a_public_bucket_a_wrong_clock_and_no_encryption(world):
    cos, oss = world.stand_ins(["cos", "oss"])
    world.run("check")
    cos.clock_skew, oss.public = 600, True
    world.settings["store"][0]["encrypt"] = False
    assert [*failures(world)] == ["cos encryption", "cos clock", "oss privacy"]


def test_migrate_prints_what_lets_a_plain_role_run(world, app):
    role = use_plain_role(world)
    worker = world.start(wait=False)
    worker.wait_until_idle("migrate --print")
    script = world.run("migrate", "--print", config="none.toml").stdout.decode()
    app.sql(script)
    app.sql(script.replace("-- GRANT", "GRANT").replace("the_role", role))

    worker.wait_until_ready()
    app.send(one := Verification("c1"))
    app.publish(b"not json")
    world.wait_until_stored(one)
    world.wait_for_dead()
    world.run("check")


def test_status_shows_what_is_stuck_and_the_rest_when_a_service_is_down(world, app):
    _, sick = world.stand_ins()
    sick.mode = "503"
    worker = world.start()
    app.send(*batch(3))
    app.publish(b"not json")
    worker.wait_for_count("stored", 3)
    world.wait_for_dead()
    worker.stop()
    app.flood([b"1", b"2", b"3"])
    world.run("backlog", "park", "--limit", 1)
    app.sql("INSERT INTO mq_message (content, create_time) VALUES ('{}', now() - interval '1 h')")
    sick.mode = "ok"

    (status,) = world.json("status")
    assert status["queues"][0] == {"queue": MAIN, "ready": 2, "consumers": 0}
    assert (status["stored_in_last_minute"], status["parked"], status["outbox"]["new"]) == (3, 1, 1)
    assert [(owed["store"], owed["copies"], owed["last_error"]) for owed in status["owed_copies"]] == [("oss", 3, None)]
    assert status["dead_letters"] == [{"reason": "not_json", "count": 1}]
    assert status["outbox"]["oldest_unsent_seconds"] >= 3600

    world.settings["rabbitmq"]["url"] = world.stack.broker.url_at(free_port())
    assert world.json("status", status=1)[0]["dead_letters"] == status["dead_letters"]
    world.settings["rabbitmq"]["url"] = world.stack.broker.url
    world.settings["postgres"]["url"] = world.stack.postgres.url(world.name, free_port())
    assert MAIN.encode() in world.run("status", status=1).stdout


def test_show_and_fetch_go_by_the_digest(world, app):
    world.start()
    app.send(one := Verification("c1", size=300_000))
    world.wait_until_stored(one)
    app.publish(Verification("c1", variant=1).body)
    world.wait_for_dead()
    world.stores[0].put(one.key, b"{}")

    (shown,) = world.json("show", "c1")
    assert (shown["state"], shown["md5"]) == ("stored", hashlib.md5(one.material).hexdigest())
    assert [copy["copy"] for copy in shown["copies"]] == ["different", "good"]
    assert [(held["state"], held["reason"]) for held in shown["held_messages"]] == [("dead", "conflict")]
    assert world.run("fetch", "c1").stdout == one.material

    argv = [world.binary, "--config", world.write_config(), "fetch", "c1"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as closed:
        closed.stdout.close()
        assert (closed.stderr.read(), closed.wait()) == (b"", 0)

    world.stores[1].delete(one.key)
    assert world.run("fetch", "c1", status=1).stdout == b""
    assert b"nothing is known" in world.run("show", "c2", status=1).stderr


def test_verify_finds_every_gap_and_repairs_what_it_safely_can(world, app):
    first, second = world.stores
    worker = world.start()
    app.send(*(ours := [Verification(name) for name in ("fine", "missing", "damaged", "no-url", "lost")]))
    world.wait_until_stored(*ours)
    worker.stop()
    app.add_rows([Verification("pending")])
    as_spring_stored(world, Verification("astray"), world.stores)
    app.sql("UPDATE identity_verification SET material_info_url = 'https://x/y' WHERE certify_id = 'astray'")
    second.delete(ours[1].key)
    first.put(ours[2].key, b"{}")
    app.sql("UPDATE identity_verification SET material_info_url = NULL WHERE certify_id = 'no-url'")
    first.delete(ours[4].key), second.delete(ours[4].key)
    as_spring_stored(world, single := Verification("single", "a/张三"), [second])
    as_spring_stored(world, split := Verification("split"), [first])
    second.put(split.key, b"{}")

    def findings(*options):
        *rows, summary = world.json("verify", *options, status=1)
        assert (summary["checked"], summary["findings"]) == (8, len(rows))
        return {(row["certify_id"], row["store"], row["problem"]) for row in rows}

    beyond_repair = {
        (id, store, problem)
        for id, problem in [("lost", "missing"), ("split", "different")]
        for store in ("cos", "oss")
    }
    beyond_repair.add(("astray", None, "wrong URL"))
    repairable = {
        ("missing", "oss", "missing"),
        ("damaged", "cos", "different"),
        ("no-url", None, "no URL"),
        ("single", "cos", "missing"),
    }
    assert findings() == findings("--repair") == beyond_repair | repairable
    assert findings() == beyond_repair
    world.wait_until_stored(*ours[:4], single)
    assert [store.get(split.key) for store in world.stores] == [split.material, b"{}"]


def test_verify_fills_a_store_that_was_added_later(world, app):
    both = world.stand_ins()
    world.use_stores(both[:1])
    world.start()
    app.send(*(many := batch(1200)))
    world.wait_for_urls(1200)
    world.use_stores(both)

    assert world.json("verify", "--repair")[-1]["repaired"] == 1200
    assert [totals["checked"] for totals in world.json("verify")] == [1200]
    assert all(map(world.in_every_store, many))


def test_status_before_the_first_start_has_both_servers_up_and_says_what_they_lack(world):
    services = world.json("status", status=1)[0]["services"]
    assert all(service["up"] for service in services)
    assert "no queue" in services[0]["error"] and "migrate" in services[1]["error"]


def test_show_fails_when_no_store_has_what_a_url_promises(world):
    world.run("migrate")
    as_spring_stored(world, one := Verification("c1"), world.stores[1:])
    world.run("show", "c1")
    world.stores[1].delete(one.key)
    assert world.json("show", "c1", status=1)[0]["state"].startswith("missing")
