"""If `check` exits 0, `run` stores a message and keeps a dead letter. If not, both name the cause."""

import pytest
from support import add_trigger, failures, use_plain_role

from rig.app import Verification

ALTER = "ALTER TABLE identity_verification "
POLICY = ALTER + "ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON identity_verification "

CAUSES = {
    "bytea": (ALTER + "ALTER certify_id TYPE bytea USING certify_id::bytea", "certify_id is bytea"),
    "epoch": (ALTER + "DROP updated_at, ADD updated_at bigint", '"updated_at" is of type bigint'),
    "constraint": (ALTER + "ADD CONSTRAINT only_cdn CHECK (material_info_url LIKE '%cdn%')", "only_cdn"),
    "no policy": (ALTER + "ENABLE ROW LEVEL SECURITY", "row-level security"),
    "policy to read": (POLICY + "FOR SELECT USING (true)", "row-level security"),
    "trigger raises": ("RAISE 'private words'", "in the function audit"),
    "trigger lacks a right": ("DELETE FROM pg_authid", "pg_authid in the function audit"),
    "trigger discards": ("RETURN NULL", "a trigger"),
    "trigger rewrites": ("NEW.material_info_url := NULL", "a trigger"),
}


def apply(world, sql):
    role = use_plain_role(world)
    world.app.sql(f"GRANT CREATE ON SCHEMA public TO {role}; GRANT SELECT, UPDATE ON identity_verification TO {role}")
    world.app.sql(sql) if sql.startswith(ALTER) else add_trigger(world.app, sql)


@pytest.mark.parametrize("cause", CAUSES)
def test_a_cause_is_named_by_check_and_by_run(world, app, cause):
    world.stand_ins()
    app.add_rows([one := Verification("c1")])
    sql, named = CAUSES[cause]
    apply(world, sql)

    (detail,) = failures(world).values()
    assert named in detail and "private words" not in detail
    world.declare()
    app.publish(one.body)
    world.start(wait=False).wait_for_log(named.replace('"', '\\"'))


@pytest.mark.parametrize("may_insert", [True, False])
def test_an_empty_table_is_no_proof_while_it_has_a_trigger(world, app, may_insert):
    app.sql(ALTER + "ADD status integer NOT NULL, ADD created_at timestamp NOT NULL, ADD note text NOT NULL")
    apply(world, "RAISE 'no'")
    if may_insert:
        app.sql(f"GRANT INSERT ON identity_verification TO {world.name}")
    assert ("a trigger raised" if may_insert else "add a row") in failures(world)["postgres message"]

    app.sql("DROP TRIGGER audit ON identity_verification")
    world.run("check")
    assert not app.value("SELECT is_called FROM identity_verification_id_seq")


def test_trials_leave_no_trace_and_one_bad_row_fails_none(world, app):
    worker = world.start()
    app.send(one := Verification("c1"))
    world.wait_until_stored(one)
    worker.stop()
    app.add_rows([Verification("bad")])
    add_trigger(app, "IF NEW.certify_id = 'bad' THEN RAISE 'no'; END IF")
    tables = [name for (name,) in app.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")]
    before = [app.sql(f"SELECT xmin::text, * FROM {table}") for table in tables]

    world.run("check")
    assert [app.sql(f"SELECT xmin::text, * FROM {table}") for table in tables] == before


def test_an_index_that_cannot_serve_is_found_and_its_fix_works(world, app):
    app.sql(ALTER + "DROP CONSTRAINT identity_verification_certify_id_key")
    app.sql("CREATE UNIQUE INDEX ON identity_verification (lower(certify_id))")
    app.sql(failures(world)["postgres index"].split("; ")[-1])
    world.run("check")


def test_a_table_that_keeps_no_dead_letter_is_an_outage(world, app):
    worker = world.start()
    add_trigger(app, "RAISE 'no'", "identity_uploader_held", "INSERT")
    assert [*failures(world)] == ["postgres dead letter"]
    app.publish(Verification("no-row").body)

    worker.wait_until_idle("in the function audit")
    app.sql("DROP TRIGGER audit ON identity_uploader_held")
    assert world.wait_for_dead()[0].retry_count == 4


def test_an_old_row_that_passes_does_not_hide_that_new_ones_are_refused(world, app):
    app.add_rows([Verification("old"), Verification("new")])
    app.sql("UPDATE identity_verification SET material_info_url = 'https://old' WHERE certify_id = 'old'")
    apply(world, "IF NEW.certify_id <> 'old' THEN RAISE 'no partition'; END IF")

    assert "a trigger raised" in failures(world)["postgres message"]


def test_a_narrow_domain_is_found_in_an_empty_table(world, app):
    app.sql(f"CREATE DOMAIN url varchar(40); {ALTER} ALTER material_info_url TYPE url")
    assert "holds 40 characters" in failures(world)["postgres columns"]


def test_a_url_column_that_is_not_null_works_throughout(world, app):
    app.sql(ALTER + "ALTER material_info_url SET DEFAULT '', ALTER material_info_url SET NOT NULL")
    world.start()
    app.send(one := Verification("c1"))
    world.wait_until_stored(one)

    world.run("check")
    world.run("erase", "--certify-id", "c1", "--yes")
    assert app.url(one) == ""
