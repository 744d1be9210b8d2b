"""`erase`: everywhere, for good, and only that person."""

import os
import pty
import subprocess

import pytest
from support import as_spring_stored, batch, set_url, store_all

from rig.app import DEAD_KEY, Verification
from rig.process import wait_for

TABLES = [
    "identity_uploader_ledger",
    "identity_uploader_owed",
    "identity_uploader_held",
    "identity_uploader_outbox",
    "mq_message",
]


@pytest.fixture
def short_leases(world):
    """For the tests that wait for a lease to end."""
    world.settings["upload"]["timeout_ms"], world.settings["postgres"]["timeout_ms"] = 3000, 1500


def remaining(world, username):
    (receipt,) = world.json("erase", "--username", username, "--yes", status=1)
    return [(copy["store"], copy["key"]) for copy in receipt["remaining"]]


def test_a_person_is_erased_everywhere_and_nobody_else(world, app):
    worker = world.start()
    app.send(stored := Verification("stored", "li"), other := Verification("other", "wang"))
    as_spring_stored(world, Verification("spring", "li"), world.stores)
    world.wait_until_stored(stored, other)
    for body in (Verification("dead", "li").body[:-9], Verification("other", "li", variant=1).body):
        app.publish(body, key=DEAD_KEY)
    world.wait_for_dead(2)
    worker.stop()
    app.publish(Verification("parked", "li").body)
    world.run("backlog", "park")
    app.sql("INSERT INTO mq_message (content) VALUES (%s)", Verification("outbox", "li").body.decode())

    world.run("erase", "--username", "li", status=2)
    assert world.in_every_store(stored)
    ids = ["dead", "outbox", "parked", "spring", "stored"]
    (receipt,) = world.json("erase", "--username", "li", "--yes")
    assert (receipt["erased"], receipt["messages_deleted"], receipt["remaining"]) == (ids, 4, [])
    assert {"backups", "replicas", "the broker's files"} <= {each["place"] for each in receipt["out_of_reach"]}

    assert [store.keys() for store in world.stores] == [[other.key]] * 2
    assert (app.urls(), app.url(other) is not None) == (1, True)
    left = [row for table in TABLES for (row,) in app.sql(f"SELECT jsonb_strip_nulls(to_jsonb(t)) FROM {table} t")]
    theirs = [{name: value for name, value in row.items() if value and name != "lease_seconds"} for row in left]
    assert sorted((row for row in theirs if row["certify_id"] != "other"), key=lambda row: row["certify_id"]) == [
        {"certify_id": id, "state": "erased"} for id in ids
    ]
    assert b"was erased" in world.run("fetch", "stored", status=1).stderr
    world.run("verify")


def test_later_messages_are_dropped_and_a_new_verification_works(world, app):
    worker = world.start()
    app.add_rows([one := Verification("c1")])
    world.run("erase", "--certify-id", "c1", "--yes")
    app.publish(one.body)
    app.publish(one.body[:-9])
    app.send(new := Verification("c2"))

    worker.wait_for_count("erased", 1)
    worker.wait_for_log("dead letter")
    world.wait_until_stored(new)
    assert (world.stores[0].keys(), world.held("dead")) == ([new.key], [])


@pytest.mark.parametrize("under_way", ["upload", "repair", "upload of a killed worker"])
@pytest.mark.usefixtures("short_leases")
def test_what_was_under_way_cannot_bring_the_material_back(world, app, under_way):
    _, late = stores = world.stand_ins()
    late.mode = "503" if under_way == "repair" else "ok"
    worker = world.start()
    late.hold.clear()
    app.send(one := Verification("c1"))
    world.wait_for_urls(1)
    late.mode = "ok"
    wait_for("the PUT", lambda: late.held)
    if "killed" in under_way:
        worker.kill()
    erase = world.spawn("erase", "--username", "user", "--yes")
    erase.wait_for_log("waiting for uploads")
    late.hold.set()
    wait_for("the PUT to land", lambda: late.puts[one.key])

    assert erase.child.wait(60) == 0
    assert [store.get(one.key) for store in stores] == [None, None]
    assert (app.url(one), world.owed()) == (None, 0)


def test_with_a_store_down_it_says_what_remains_and_can_be_run_again(world, app):
    first, second = world.stand_ins()
    world.start()
    app.send(one := Verification("c1"))
    world.wait_until_stored(one)
    second.mode = "503"

    assert remaining(world, "user") == [("oss", one.key), ("oss", "identity-material/user/")]
    assert first.get(one.key) is None
    second.mode = "ok"
    assert world.json("verify", status=1)[0]["problem"] == "half erased"
    world.run("erase", "--username", "user", "--yes")
    assert second.get(one.key) is None


def test_it_never_claims_what_it_did_not_do_and_spares_other_messages(world, app):
    worker = world.start()
    app.send(one := Verification("c1"))
    world.wait_until_stored(one)
    worker.stop()
    app.sql("""INSERT INTO mq_message (content, to_exchange) VALUES ('{"username":"user"}', 'accounts')""")
    world.use_stores(world.stores[:1])

    for typo in (["--username", "usre"], ["--certify-id", "c1 "]):
        assert b"nothing was erased" in world.run("erase", *typo, "--yes", status=1).stderr
    assert remaining(world, "user") == [("oss", one.key)]
    assert app.value("SELECT count(content) FROM mq_message") == 1


def test_a_wrong_name_in_a_message_does_not_erase_the_rows_owner(world, app):
    world.start()
    app.add_rows([Verification("c1", "owner")])
    app.publish((one := Verification("c1", "other")).body)
    world.wait_until_stored(one)

    (result,) = world.json("erase", "--username", "other", "--yes", status=1)
    assert (result["erased"], result["remaining"][0]["certify_id"]) == ([], "c1")
    assert world.is_stored(one)


@pytest.mark.parametrize("how", ["configured again", "retired"])
def test_a_copy_in_a_store_that_is_not_configured_is_remembered_until_it_is_gone(world, app, how):
    stores = world.stores
    store_all(world, one := Verification("c1"))
    assert b"still configured" in world.run("retire", "oss", "--yes", status=1).stderr
    world.use_stores(stores[:1])

    assert remaining(world, "user") == [("oss", one.key)]
    app.sql("DELETE FROM identity_verification")
    assert remaining(world, "user") == [("oss", one.key)]
    assert world.json("verify", status=1)[0]["problem"] == "half erased"
    if how == "retired":
        world.run("retire", "typo", "--yes", status=1)
        world.run("retire", "oss", status=2)
        assert world.json("retire", "oss", "--yes") == [{"copies_forgotten": 1, "erasures_finished": 1}]
    else:
        world.use_stores(stores)
        world.run("erase", "--username", "user", "--yes")
        assert stores[1].keys() == []
    assert app.sql("SELECT state, username FROM identity_uploader_ledger") == [("erased", None)]
    world.run("verify")


def test_objects_whose_rows_are_gone_are_found_and_nobody_elses(world, app):
    world.run("migrate")
    world.declare()
    others = [Verification(f"o{n}", name) for n, name in enumerate(["li2", "li/x", "l", "LI"])]
    for one in [Verification("c1", "li"), Verification("c 2+张", "li"), *others]:
        world.stores[1].put(one.key, one.material)

    assert world.json("erase", "--username", "li", "--yes")[0]["erased"] == ["c 2+张", "c1"]
    assert sorted(world.stores[1].keys()) == sorted(one.key for one in others)


@pytest.mark.parametrize("scheme", ["https://", "oss://", "//", ""])
def test_a_url_that_leads_elsewhere_is_a_copy_that_remains(world, app, scheme):
    world.run("migrate")
    as_spring_stored(world, one := Verification("c1"), world.stores)
    set_url(app, f"{scheme}old.example.com/{one.key}")

    assert remaining(world, "user") == remaining(world, "user") == [("old.example.com", one.key)]
    world.run("retire", "old.example.com", "--yes")
    world.run("erase", "--username", "user", "--yes")


def test_a_message_that_waits_in_the_broker_is_dropped_and_a_later_verification_is_not(world, app):
    world.run("migrate")
    world.declare()
    app.flood(one.body for one in [*batch(50, username="wang"), Verification("queued", "li")])

    assert world.json("erase", "--username", "li", "--yes")[0]["erased"] == ["queued"]
    assert app.value("SELECT count(username) FROM identity_uploader_ledger") == 0
    app.add_rows(batch(50, username="wang"))
    app.send(new := Verification("new", "li"))
    world.start().wait_for_count("erased", 1)
    world.wait_until_stored(new, *batch(50, username="wang"))
    assert world.held("dead") == world.held("retrying") == []


def test_a_broker_that_cannot_be_searched_is_no_success(world, app):
    store_all(world, Verification("c1"))
    world.proxy_broker().refusing = True
    assert remaining(world, "user") == [("rabbitmq", None)]
    assert world.stores[0].keys() == []


@pytest.mark.usefixtures("short_leases")
def test_an_upload_that_a_store_commits_late_is_announced_found_and_deleted(world, app):
    _, late = world.stand_ins()
    world.start()
    late.hold.clear()
    app.send(one := Verification("c1"))
    world.wait_for_urls(1)

    assert world.json("erase", "--username", "user", "--yes")[0]["out_of_reach"][0]["place"] == "a late upload"
    late.hold.set()
    wait_for("the PUT to land", lambda: late.get(one.key))
    assert world.json("verify", "--quick", status=1)[0]["problem"] == "erased"
    world.run("verify", "--repair")
    assert late.get(one.key) is None


@pytest.mark.usefixtures("short_leases")
def test_it_waits_only_for_uploads_that_have_not_ended_and_no_longer_than_a_lease(world, app):
    store_all(world, Verification("c1", "ended"), Verification("c2", "stepped"))
    # As if the clock had been set back.
    app.sql("UPDATE identity_uploader_ledger SET busy_until = now() + interval '1 h'")
    app.sql("UPDATE identity_uploader_ledger SET leases = '{oss:1}' WHERE certify_id = 'c2'")

    assert b"waiting" not in world.run("erase", "--username", "ended", "--yes").stderr
    assert b"under way seconds=5" in world.run("erase", "--username", "stepped", "--yes").stderr


def test_an_object_in_another_folder_goes_if_the_url_and_its_name_agree(world, app):
    world.run("migrate")
    app.add_rows([Verification("c1", "li"), Verification("c2", "li")])
    for certify_id, key in (("c1", "prod/identity-material/li/c1.json"), ("c2", "uploads/7.json")):
        world.stores[1].put(key, b"{}")
        set_url(app, world.stores[0].url_of(key), certify_id)

    assert remaining(world, "li") == remaining(world, "li") == [("all", "uploads/7.json")]
    assert world.stores[1].keys() == ["uploads/7.json"]


def test_by_id_it_finds_an_object_of_which_nothing_else_is_left(world):
    world.run("migrate")
    for key in ("identity-material/li/c1.json", other := "identity-material/staging/li/c1.json"):
        world.stores[1].put(key, b"{}")

    world.run("erase", "--certify-id", "c1", "--yes")
    world.run("verify", "--repair", status=1)
    assert world.stores[1].keys() == [other]
    assert [entry["certify_id"] for entry in world.json("audit", "--username", "li")] == ["c1"]


def test_a_new_verification_that_arrives_while_it_asks_is_kept(world, app):
    store_all(world, Verification("c1", "li"))
    ours, theirs = pty.openpty()
    argv = [world.binary, "--config", world.write_config(), "erase", "--username", "li"]
    with subprocess.Popen(argv, stdin=theirs, stderr=theirs, env=world.env) as erase, open(ours, "r+b", 0) as terminal:
        os.close(theirs)
        wait_for("the question", lambda: b"?" in terminal.read(1000))
        app.send(Verification("new", "li"))
        world.run("backlog", "park")
        terminal.write(b"y\n")
        assert erase.wait(60) == 0
    assert [message.certify_id for message in world.held("parked")] == ["new"]


def test_what_may_be_someone_elses_is_reported_and_left(world, app):
    app.sql("""CREATE EXTENSION citext; CREATE INDEX ON identity_verification (certify_id);
               ALTER TABLE identity_verification
               DROP CONSTRAINT identity_verification_certify_id_key, ALTER username TYPE citext""")
    world.run("migrate")
    world.declare()
    app.add_rows([Verification("shared", "amy"), Verification("parked", "wang")])
    as_spring_stored(world, shared := Verification("shared", "li"), world.stores)
    as_spring_stored(world, capital := Verification("capital", "Li"), world.stores)
    app.publish(Verification("parked", "li").body)
    world.run("backlog", "park")

    (receipt,) = world.json("erase", "--username", "li", "--yes", status=1)
    assert sorted(copy["certify_id"] for copy in receipt["remaining"]) == ["capital", "parked", "shared"]
    assert world.is_stored(shared) and world.is_stored(capital) and len(world.held("parked")) == 1
    world.stores[0].put(Verification("shared", "amy").key, b"{}")
    world.run("erase", "--certify-id", "shared", "--yes")
    assert world.stores[0].keys() == [capital.key]


def test_messages_go_in_every_spelling_of_the_id_and_no_others(world, app):
    app.sql("ALTER TABLE identity_verification ALTER certify_id TYPE bigint USING 1")
    world.run("migrate")
    world.declare()
    app.add_rows([Verification("7"), Verification("-7")])
    for one in (Verification("007"), Verification("-7")):
        app.publish(one.body)
        app.sql("INSERT INTO mq_message (content) VALUES (%s)", one.body.decode())
    world.run("backlog", "park")

    assert world.json("erase", "--certify-id", "7", "--yes")[0]["messages_deleted"] == 2
    assert [message.certify_id for message in world.held("parked")] == ["-7"]


def test_a_list_is_erased_in_one_go_and_lines_that_match_nobody_or_two_are_reported(world, app):
    kept = [Verification("kept", "wang"), Verification("7", "zhao"), Verification("other", "7")]
    store_all(world, Verification("c1", "li"), Verification("c2", "张, 三"), Verification("c3", "wang"), *kept)
    world.stores[0].put("identity-material/rowless/c4.json", b"{}")
    app.publish(Verification("c5", "queued").body)
    (world.folder / "list.csv").write_text(
        '\ufeffUsername\r\n li \r\n\r\n"张, 三"\r\nc3\r\ntypo\r\n7\r\nrowless\r\nqueued'
    )
    ids = ["c1", "c2", "c3", "c4", "c5"]

    (preview,) = world.json("erase", "--from", "list.csv", "--dry-run")
    assert (preview["verifications"], preview["unmatched"], app.urls()) == (ids, ["typo"], 6)
    (receipt,) = world.json("erase", "--from", "list.csv", "--yes", status=1)
    assert (receipt["erased"], receipt["unmatched"]) == (ids, ["typo"])
    assert [copy["certify_id"] for copy in receipt["remaining"]] == ["7"]
    assert sorted(world.stores[0].keys()) == sorted(one.key for one in kept)
    assert [entry["certify_id"] for entry in world.json("audit", "--username", "rowless")] == ["c4"]
    world.stores[0].put("identity-material/kept/c6.json", b"{}")
    app.add_rows([Verification("c7", "name")])
    (world.folder / "list.csv").write_text("name\nkept")
    (receipt,) = world.json("erase", "--from", "list.csv", "--yes", status=1)
    assert (receipt["erased"], [copy["certify_id"] for copy in receipt["remaining"]]) == ([], ["name", "kept"])
    assert b"cannot use none.txt" in world.run("erase", "--from", "none.txt", status=2).stderr
