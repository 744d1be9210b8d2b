"""A mistake in the configuration names the file, the key and the fix, and exits 2."""

import os
import subprocess

import pytest

GOOD = """
[rabbitmq]
url = "amqp://app:hunter2@127.0.0.1:1"
[postgres]
url = "postgres://app:hunter2@127.0.0.1:1/app"
[[store]]
name = "a"
kind = "s3"
endpoint = "http://127.0.0.1:1"
bucket = "b"
access_key = "k"
secret_key = "hunter2"
"""


def migrate(binary, tmp_path, text, command="migrate"):
    """`migrate` loads the whole file, and then tries only PostgreSQL."""
    (tmp_path / "my.toml").write_bytes(text.encode())
    result = subprocess.run([binary, "--config", "my.toml", command], cwd=tmp_path, capture_output=True, text=True)
    return result.returncode, result.stderr


@pytest.mark.parametrize(
    ("old", "new", "key", "hint"),
    [
        ("[rabbitmq]", "[worker]\nthread = 4\n[rabbitmq]", "worker.thread (line 3)", "`threads`"),
        ("[rabbitmq]", "[worker]\nthreads = 0\n[rabbitmq]", "worker.threads", "from 1 to 4096"),
        ("[rabbitmq]", "[rabbitmq]\nqueue_type = 'lazy'", "rabbitmq.queue_type", "`classic` or `quorum`"),
        ("[rabbitmq]", f"[rabbitmq]\nqueue = '{'q' * 256}'", "rabbitmq.queue", "255 bytes"),
        ("[rabbitmq]", "[tls]\nca_file = 'my.toml'\n[rabbitmq]", "tls.ca_file", "no PEM certificate"),
        ("amqp://", "http://", "rabbitmq.url", "write amqp://"),
        ("1/app", "1/app?sslmode=yes", "postgres.url", "verify-full"),
        ('secret_key = "hunter2"', 'secret_key = "hunter2', "line 12", "not TOML"),
        ('secret_key = "hunter2"', "secret_key = 2077", "store[0].secret_key", "write a string"),
        (
            'secret_key = "hunter2"',
            'secret_key = "${UNSET_NAME}"',
            "store[0].secret_key",
            "UNSET_NAME is not set",
        ),
        ('secret_key = "hunter2"', 'secret_key = "a${hunter2}b"', "store[0].secret_key", "part of a secret"),
        ('secret_key = "hunter2"', 'secret_key = "a${2077}b"', "store[0].secret_key", "part of a secret"),
        (
            'secret_key = "hunter2"',
            'secret_key_file = "none"',
            "store[0].secret_key_file",
            "cannot read none",
        ),
        ("secret_key = ", "secret_key_file = 'hunter2Xq81LmPz0' #", "store[0].secret_key_file", "not the secret"),
        ('url = "amqp', 'url_file = "amqp', "rabbitmq.url_file", "not the secret"),
        ('secret_key = "hunter2"', "", "store[0].secret_key", "add this key"),
        ('bucket = "b"', "", "store[0].bucket", "add this key"),
        ("[[store]]", "[store]", "store", "[[store]]"),
        ("http://127.0.0.1:1", "http://s3.invalid", "store[0].endpoint", "allow_http = true"),
        ('kind = "s3"', 'kind = "cos"\nregion = "r"', "store[0].bucket", "APPID"),
    ],
)
def test_a_mistake_is_named_with_its_fix(binary, tmp_path, old, new, key, hint):
    status, error = migrate(binary, tmp_path, GOOD.replace(old, new), "status")
    assert status == 2
    assert f"my.toml: {key}" in error and hint in error
    assert "hunter2" not in error and "2077" not in error.split("]", 1)[1]


def keys_named_in(error):
    return sorted(line.split("my.toml: ")[1].split()[0].strip(":") for line in error.splitlines())


def test_all_mistakes_are_reported_at_once_and_none_twice(binary, tmp_path):
    text = "[worker]\nthread = 4\nthreads = 0\n[log]\nlevel = 'loud'\n" + GOOD + "[[store]]\nname = 'b'\nkind = 'cos'"
    status, error = migrate(binary, tmp_path, text.replace("amqp://", "${UNSET}").replace('"k"', "1"), "status")
    assert status == 2
    assert keys_named_in(error) == [
        *("log.level", "rabbitmq.url", "store[0].access_key"),
        *(f"store[1].{key}" for key in ("access_key", "bucket", "region", "secret_key")),
        *("worker.thread", "worker.threads"),
    ]


@pytest.mark.parametrize("kind", ["", "kind = 'obs'"])
def test_a_store_with_no_known_kind_shows_its_other_mistakes(binary, tmp_path, kind):
    text = GOOD + f"[[store]]\nname = 'b'\nbucket = 'b'\nreferer = 'x'\naccess_key = 'k'\n{kind}"
    status, error = migrate(binary, tmp_path, text, "status")
    assert status == 2
    assert keys_named_in(error) == [f"store[1].{key}" for key in ("kind", "referer", "secret_key")]


def test_a_file_saved_on_windows_reads_the_same(binary, tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "PORT", "1")
    status, error = migrate(binary, tmp_path, "\ufeff" + GOOD.replace("\n", "\r\n").replace(":1/", ":${PORT}/"))
    assert status == 1 and "Connection refused" in error


def test_words_and_numbers_can_come_from_the_environment_too(binary, tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "TYPE", "quorum")
    text = GOOD.replace("[rabbitmq]", '[worker]\nthreads = "${THREADS}"\n[rabbitmq]\nqueue_type = "${TYPE}"')
    monkeypatch.setitem(os.environ, "THREADS", "7")
    result = migrate(binary, tmp_path, text, "status")
    assert result[0] == 1 and "my.toml" not in result[1]
    monkeypatch.setitem(os.environ, "THREADS", "5000")
    assert "worker.threads (line 3): write a whole number" in migrate(binary, tmp_path, text)[1]
    assert "in quotes" in migrate(binary, tmp_path, text.replace('"${THREADS}"', "${THREADS}"))[1]


def test_a_missing_file_is_named(binary, tmp_path):
    result = subprocess.run([binary, "run"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2 and "config.toml: No such file" in result.stderr


COMMANDS = "run,check,status,show,fetch,link,export,audit,verify,erase,expire,retire"
COMMANDS += ",init,list,keygen,reencrypt,man,publish,migrate,completions,dlq,backlog,outbox"
SUBCOMMANDS = "dlq list,dlq show,dlq replay,dlq discard,backlog park,backlog process,backlog release,outbox adopt"


def test_each_command_has_an_example_and_completions(binary):
    for command in f"{COMMANDS},{SUBCOMMANDS}".split(","):
        assert "Example: identity-uploader" in subprocess.check_output([binary, *command.split(), "--help"], text=True)
    assert "backlog" in subprocess.check_output([binary, "completions", "bash"], text=True)
    assert subprocess.check_output([binary, "--version"], text=True).startswith("identity-uploader ")
