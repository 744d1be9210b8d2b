"""Handing out material, and the record of who read or deleted it."""

import base64
import getpass
import hashlib
import json
import ssl
import urllib.error
import urllib.request

from support import as_spring_stored, store_all, use_plain_role

from rig.app import DEAD_KEY, Verification
from rig.process import wait_for


def with_dead_letters(world, one, *bodies):
    worker = world.start()
    world.app.send(one)
    world.wait_until_stored(one)
    for body in bodies:
        world.app.publish(body)
    letters = world.wait_for_dead(len(bodies))
    worker.stop()
    return letters


def open_link(world, url):
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=world.stack.certificates.ca))
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({}), tls).open(url, timeout=30).read()
    except urllib.error.HTTPError as error:
        return error.code


def test_a_link_leads_to_a_good_copy_until_it_expires_and_needs_no_broker(world):
    store_all(world, one := Verification("c 1+", "张三"))
    world.stores[0].put(one.key, b"damaged")
    world.settings["rabbitmq"] = {"url": "${NOT_SET}"}
    world.settings["log"]["level"] = "trace"

    result = world.run("link", one.certify_id)
    assert open_link(world, result.stdout.decode().strip()) == one.material
    assert b"Signature" not in result.stderr
    (link,) = world.json("link", one.certify_id, "--expires", "1s")
    assert link["store"] == "oss"
    wait_for("the link to expire", lambda: open_link(world, link["url"]) == 403)
    world.run("link", one.certify_id, "--expires", "25h", status=2)
    world.run("link", "unknown", status=1)
    assert b"NOT_SET" in world.run("status", status=2).stderr


def test_the_picture_is_decoded_or_said_to_be_absent(world):
    store_all(world, one := Verification("c1"))
    as_spring_stored(world, bare := Verification("bare"), [])
    world.stores[0].put(bare.key, b"{}")

    assert world.run("fetch", "c1", "--picture").stdout == base64.b64decode(one.face)
    assert b"has no picture" in world.run("fetch", "bare", "--picture", status=1).stderr


def test_an_export_has_the_exact_bytes_of_that_person_and_only_the_caller_can_read_it(world, app):
    one, rival = Verification("../../c1", "../li"), Verification("../../c1", "../li", variant=1)
    worker = world.start()
    app.send(one, Verification("other", "wang"))
    world.wait_for_urls(2)
    app.publish(rival.body, key=DEAD_KEY)
    world.wait_for_dead()
    worker.stop()
    app.add_rows([Verification("none", "../li")])
    folder = world.folder / "out" / "li"

    for _ in range(2):
        (manifest,) = world.json("export", "--username", "../li", "--out", folder)
    assert json.loads((folder / "manifest.json").read_text()) == manifest
    assert (manifest["complete"], manifest["without_material"]) == (True, ["none"])
    written = [(folder / each["file"]).read_bytes() for each in manifest["files"]]
    assert written == [one.material, rival.body]
    assert [each["sha256"] for each in manifest["files"]] == [hashlib.sha256(each).hexdigest() for each in written]
    assert sorted(path.stat().st_mode & 0o777 for path in folder.parent.rglob("*")) == [0o600] * 3 + [0o700]
    assert b"not empty" in world.run("export", "--username", "wang", "--out", folder, status=1).stderr
    world.run("export", "--username", "typo", "--out", folder.parent / "typo", status=1)


def test_an_export_that_lacks_a_copy_says_so(world):
    store_all(world, lost := Verification("lost"), Verification("kept"))
    for store in world.stores:
        store.delete(lost.key)

    (manifest,) = world.json("export", "--username", "user", "--out", "out", status=1)
    assert [[each["certify_id"] for each in manifest[part]] for part in ("files", "failed")] == [["kept"], ["lost"]]


def test_each_access_is_recorded_and_can_be_found_by_a_name_that_is_not_kept(world, app):
    name = "张三-secret"
    bodies = [Verification("c1", name, variant=variant).body for variant in (1, 2)]
    first, second = with_dead_letters(world, Verification("c1", name), *bodies)
    as_spring_stored(world, Verification("other", "wang"), world.stores)
    world.run("fetch", "other")
    world.run("dlq", "show", first.id)
    world.run("dlq", "discard", first.id, "--dry-run")
    for command in (
        ["fetch", "c1"],
        ["link", "c1"],
        ["dlq", "show", first.id, "--body"],
        ["dlq", "discard", first.id, "--yes"],
        ["export", "--username", name, "--out", "out"],
        ["dlq", "replay", second.id, "--replace", "--yes"],
        ["erase", "--username", name, "--yes"],
    ):
        world.run(*command, "--actor", "李四", "--note", "it's ticket 7")

    entries = world.json("audit", "--username", name)
    assert " ".join(entry["action"] for entry in entries) == "fetch link show discard export export replace erase"
    assert {(each["certify_id"], each["system_user"], each["actor"], each["note"]) for each in entries} == {
        ("c1", getpass.getuser(), "李四", "it's ticket 7")
    }
    assert world.json("audit", "--certify-id", "c1", "--since", "1h") == entries
    assert [entry["message_id"] for entry in world.json("audit", "--action", "discard")] == [first.id]
    assert (world.json("audit", "--until", "1h"), len(world.json("audit"))) == ([], 9)
    assert "secret" not in str(app.sql("SELECT * FROM identity_uploader_audit"))


def test_the_workers_role_can_only_append_and_what_cannot_be_recorded_does_not_happen(world, app):
    role = use_plain_role(world)
    app.sql(world.run("migrate", "--print").stdout.decode().replace("-- GRANT", "GRANT").replace("the_role", role))
    (letter,) = with_dead_letters(world, one := Verification("c1"), Verification("c1", variant=1).body)
    world.run("fetch", "c1")
    assert world.json("audit")[0]["database_role"] == role
    may = "SELECT has_table_privilege(%s, 'identity_uploader_audit', 'UPDATE, DELETE, TRUNCATE')"
    assert not app.value(may, role)

    app.sql(f"REVOKE INSERT ON identity_uploader_audit FROM {role}")
    for command in (
        ["fetch", "c1"],
        ["link", "c1"],
        ["export", "--username", "user", "--out", "out"],
        ["dlq", "show", letter.id, "--body"],
        ["dlq", "discard", "--all", "--yes"],
        ["dlq", "replay", "--all", "--replace", "--yes"],
        ["erase", "--username", "user", "--yes"],
    ):
        result = world.run(*command, status=1)
        assert b"cannot record" in result.stderr and not result.stdout
    assert world.is_stored(one) and len(world.held("dead")) == 1
    assert not (world.folder / "out").exists()


def test_an_export_leaves_out_what_may_be_someone_elses_and_what_was_erased_since(world, app):
    store_all(world, Verification("c1", "wang"))
    app.add_rows([Verification("stored", "wang"), Verification("dead", "wang")])
    worker = world.start()
    app.publish(Verification("stored", "li").body)
    app.publish(Verification("dead", "li").body, key=DEAD_KEY)
    world.wait_for_urls(2)
    world.wait_for_dead()
    worker.stop()

    for name, files, failed in (("li", [], ["stored", "dead"]), ("wang", ["c1"], ["stored", "dead"])):
        (manifest,) = world.json("export", "--username", name, "--out", name, status=1)
        assert [[each["certify_id"] for each in manifest[part]] for part in ("files", "failed")] == [files, failed]
    world.run("erase", "--certify-id", "c1", "--yes")
    (world.folder / "wang/my-message.json").touch()
    world.run("export", "--username", "wang", "--out", "wang", status=1)
    assert {path.name for path in (world.folder / "wang").iterdir()} == {"manifest.json", "my-message.json"}

    world.stores[0].put((rowless := Verification("x", "a%2Fb")).key, rowless.material)
    assert world.json("export", "--username", "a/b", "--out", "slash", status=1)[0]["files"] == []


def test_an_export_finds_an_object_that_no_row_names_and_a_message_in_the_outbox(world, app):
    world.run("migrate")
    world.stores[1].put((orphan := Verification("orphan")).key, orphan.material)
    app.sql("INSERT INTO mq_message (content) VALUES (%s)", (unsent := Verification("unsent")).body.decode())
    world.settings["rabbitmq"] = {}

    (manifest,) = world.json("export", "--username", "user", "--out", "out")
    written = {each["state"]: (world.folder / "out" / each["file"]).read_bytes() for each in manifest["files"]}
    assert written == {"stored": orphan.material, "outbox": unsent.body}
