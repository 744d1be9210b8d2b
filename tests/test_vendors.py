"""COS and OSS, with their own SDKs as the judges. Every request stays on loopback."""

import base64
import hashlib
import random
import socket

import alibabacloud_oss_v2 as oss
import pytest
import qcloud_cos
from support import check_rows

from rig.app import Verification
from rig.servers import ACCESS_KEY, SECRET_KEY, STORE_DOMAIN
from rig.signatures import Keys
from rig.standin import CUSTOM_DOMAIN

TOKEN = "CAIS+a/b=="
ALPHABET = "aZ09 +%20?#&=;:@,$!*'\"()[]{}<>|^`~-_.张é😀\u2028\u00a0"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    def resolve(host, *rest, real=socket.getaddrinfo, **options):
        assert host == "127.0.0.1" or host.endswith("localhost"), host
        return real("127.0.0.1", *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setenv("no_proxy", "*")


class OssSdk:
    def __init__(self, world, store, secret=SECRET_KEY, token=None):
        config, self.bucket = oss.config.load_default(), store.vendor.bucket
        config.credentials_provider = oss.credentials.StaticCredentialsProvider(ACCESS_KEY, secret, token)
        config.region, config.endpoint = store.vendor.region, f"https://{STORE_DOMAIN}:{store.port}"
        config.http_client = oss.transport.RequestsHttpClient()
        config.http_client._verify = str(world.stack.certificates.ca)
        self.client = oss.Client(config)

    def put(self, key, body):
        md5 = base64.b64encode(hashlib.md5(body).digest()).decode()
        self.client.put_object(oss.PutObjectRequest(self.bucket, key, body=body, content_md5=md5))

    def get(self, key):
        return self.client.get_object(oss.GetObjectRequest(self.bucket, key)).body.read()

    def keys(self, prefix):
        pages = self.client.list_objects_paginator().iter_page(oss.ListObjectsRequest(self.bucket, prefix=prefix))
        return [item.key for page in pages for item in page.contents or []]

    def versions(self, key):
        found = self.client.list_object_versions(oss.ListObjectVersionsRequest(self.bucket, prefix=key))
        return [item.version_id for item in found.version or []]

    def delete(self, key, version):
        self.client.delete_object(oss.DeleteObjectRequest(self.bucket, key, version_id=version))


class CosSdk:
    def __init__(self, world, store, secret=SECRET_KEY, token=None):
        config = qcloud_cos.CosConfig(
            Region=store.vendor.region,
            Endpoint=f"{STORE_DOMAIN}:{store.port}",
            SecretId=ACCESS_KEY,
            SecretKey=secret,
            Token=token,
            VerifySSL=str(world.stack.certificates.ca),
        )
        self.client, self.bucket = qcloud_cos.CosS3Client(config, retry=0), store.vendor.bucket

    def put(self, key, body):
        self.client.put_object(self.bucket, body, key, EnableMD5=True)

    def get(self, key):
        return self.client.get_object(self.bucket, key)["Body"].get_raw_stream().read()

    def keys(self, prefix, marker=""):
        page = self.client.list_objects(self.bucket, prefix, Marker=marker)
        later = self.keys(prefix, page["NextMarker"]) if page["IsTruncated"] == "true" else []
        return [item["Key"] for item in page.get("Contents", [])] + later

    def versions(self, key):
        return [item["VersionId"] for item in self.client.list_objects_versions(self.bucket, key).get("Version", [])]

    def delete(self, key, version):
        self.client.delete_object(self.bucket, key, VersionId=version)


SDKS = {"cos": CosSdk, "oss": OssSdk}


@pytest.mark.parametrize("kind", SDKS)
def test_a_stand_in_takes_its_vendors_sdk_and_no_wrong_key(world, kind):
    (store,) = world.stand_ins([kind])
    store.versions, sdk, key = {}, SDKS[kind](world, store), "a/张 +%?#&.json"
    sdk.put(key, b"old")
    sdk.put(key, b"new")
    assert (sdk.get(key), sdk.keys("a/张 +")) == (b"new", [key])
    newest, _ = sdk.versions(key)
    sdk.delete(key, newest)
    assert sdk.get(key) == b"old"
    with pytest.raises(Exception, match="SignatureDoesNotMatch"):
        SDKS[kind](world, store, secret="wrong").get(key)


@pytest.mark.parametrize("kind", SDKS)
@pytest.mark.parametrize(("seed", "token", "custom_domain"), [(1, None, False), (2, TOKEN, True)])
def test_whatever_the_names_the_sdk_reads_what_the_worker_signed(world, app, kind, seed, token, custom_domain):
    (store,) = world.stand_ins([kind])
    store.keys[ACCESS_KEY], store.versions, store.page_size = Keys(SECRET_KEY, token), {}, 7
    settings = world.settings["store"][0]
    settings["session_token"] = token or ""
    if custom_domain:
        del settings["endpoint"]
        settings["custom_domain"] = f"{CUSTOM_DOMAIN}:{store.port}"
    chance = random.Random(seed)
    username, *ids = ["x" + "".join(chance.choices(ALPHABET, k=chance.randint(8, 14))) for _ in range(101)]
    rows = check_rows(world, 0)
    assert [rows[f"cos {name}"]["result"] for name in ("head", "list", "list versions", "signed link")] == ["ok"] * 4
    world.start()
    app.send(*(many := [Verification(id, username) for id in ids]))
    world.wait_until_stored(*many)

    sdk = SDKS[kind](world, store, token=token)
    assert sdk.keys(f"identity-material/{username}/") == sorted(one.key for one in many)
    assert all(sdk.get(one.key) == one.material for one in many)
    world.run("verify")
    world.run("erase", "--username", username, "--yes")
    assert sdk.versions("identity-material/x") == []


def test_minio_takes_every_kind_of_request(world):
    for store in world.stores:
        store.s3.put_bucket_versioning(Bucket=store.name, VersioningConfiguration={"Status": "Enabled"})
    rows = check_rows(world, 0)

    for name in ("head", "list", "list versions", "signed link", "delete", "retention", "archiving"):
        assert rows[f"cos {name}"]["result"] == "ok", rows[f"cos {name}"]
    assert rows["cos versioning"]["detail"].startswith("on:")
    assert not {"Versions", "DeleteMarkers"} & {*store.s3.list_object_versions(Bucket=store.name)}
