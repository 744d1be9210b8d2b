"""The benchmark's baseline: the same job in the shape of the Spring consumer, on boto3, pika and psycopg.

Each thread takes one message, PUTs it to one store after the other, updates the row, and acks.
"""

import base64
import hashlib
import json
import os
import threading
from typing import Any

import boto3
import pika
import psycopg
from botocore.config import Config

UPDATE = "UPDATE identity_verification SET material_info_url = %s, updated_at = now() WHERE certify_id = %s"


def consume(settings: dict[str, Any], clients: list[Any]) -> None:
    db = psycopg.connect(settings["postgres"]["url"], autocommit=True, sslmode="disable")
    channel: Any = pika.BlockingConnection(pika.URLParameters(settings["rabbitmq"]["url"])).channel()
    channel.basic_qos(prefetch_count=1)
    for delivery, _, body in channel.consume(os.environ["QUEUE"]):
        message = json.loads(body)
        json.loads(material := message["materialInfo"].encode())
        key = f"identity-material/{message['username']}/{message['certifyId']}.json"
        md5 = base64.b64encode(hashlib.md5(material).digest()).decode()
        for client in clients:
            client.put_object(Bucket="material", Key=key, Body=material, ContentMD5=md5)
        db.execute(UPDATE, [f"{settings['store'][0]['endpoint']}/material/{key}", message["certifyId"]])
        channel.basic_ack(delivery.delivery_tag)


def without_expect(request: Any, **_: object) -> None:
    """Spares boto3 a round trip that the worker does not make either."""
    del request.headers["Expect"]


def main() -> None:
    settings = json.loads(os.environ["SETTINGS"])
    threads = settings["worker"]["threads"]
    options = {"payload_signing_enabled": False, "addressing_style": "path"}
    config = Config(max_pool_connections=threads, request_checksum_calculation="when_required", s3=options)
    clients = [
        boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=store["endpoint"],
            verify=settings["tls"]["ca_file"],
            aws_access_key_id=store["access_key"],
            aws_secret_access_key=store["secret_key"],
            config=config,
        )
        for store in settings["store"]
    ]
    for client in clients:
        client.meta.events.register("before-sign.s3.PutObject", without_expect)
    for _ in range(threads):
        threading.Thread(target=consume, args=[settings, clients]).start()


if __name__ == "__main__":
    main()
