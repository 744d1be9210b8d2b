"""A stand-in for a bucket, for what MinIO cannot do: fail on demand, and keep COS's and OSS's rules."""

import base64
import hashlib
import os
import socket
import ssl
import threading
import time
from collections import Counter
from dataclasses import dataclass
from email.utils import formatdate
from urllib.parse import quote, unquote
from xml.sax.saxutils import escape

from .proxy import Listener
from .servers import ACCESS_KEY, SECRET_KEY, STORE_DOMAIN, Certificates
from .signatures import Judge, Keys
from .standin_bucket import Answer, Contents
from .wire import Refusal, Request, http_answer

# A host that names a stand-in's bucket without saying so.
CUSTOM_DOMAIN = f"files.{STORE_DOMAIN}"


@dataclass(frozen=True)
class Vendor:
    bucket: str
    region: str
    path_style_error: str
    digest_error: str
    longest_key: int


VENDORS = {
    "cos": Vendor("material-1250000000", "ap-guangzhou", "PathStyleDomainForbidden", "BadDigest", 850),
    "oss": Vendor("material", "cn-hangzhou", "SecondLevelDomainForbidden", "InvalidDigest", 1023),
}

FAULTS = {
    "503": (503, "ServiceUnavailable"),
    "slow down": (503, "SlowDown"),
    "403": (403, "AccessDenied"),
    "302": (302, "Found"),
    "public host": (400, "PublicEndpointForbidden"),
}


def _drip(descriptor: int) -> None:
    """Sends one TLS record so slowly that it never ends, until the peer leaves."""
    for byte in b"\x17\x03\x03\x40\x00" + bytes(0x4000):
        os.write(descriptor, bytes([byte]))
        time.sleep(0.05)


class StandIn(Listener, Contents):
    """As kind `cos` or `oss` it checks signatures and that vendor's rules. As `s3` it is merely cheap."""

    def __init__(self, certificates: Certificates, kind: str = "s3") -> None:
        self.kind, self.vendor = kind, VENDORS.get(kind)
        Contents.__init__(self, kind if self.vendor else "amz")
        self.puts: Counter[str] = Counter()
        self.last_put: Request | None = None
        self.keys = {ACCESS_KEY: Keys(SECRET_KEY)}
        self.requests: Counter[str] = Counter()  # By method.
        self.mode = "ok"  # Or "hang", "reset", "deaf", "drip", or one of FAULTS.
        self.spare_probes = False  # Whether the probe object escapes the mode and the delay.
        self.public = False
        self.referers: list[str] | None = None  # Hotlink protection: the only Referers that it allows.
        self.gateway: bytes | None = None  # A whole answer that takes the place of the store's, as `mode` does.
        self.delay = 0.0
        self.takes_at_once: int | None = None  # It answers requests beyond this many with 503 SlowDown.
        self.throttled = 0
        self._working: set[int] = set()
        self._admission = threading.Lock()
        self.keep_bodies = True
        self.clock_skew = 0
        self.hold = threading.Event()  # While clear, a PUT of material waits, and then lands.
        self.hold.set()
        self.held = 0
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(certificates.chain, certificates.key)
        super().__init__()

    def settings(self) -> dict[str, object]:
        host = STORE_DOMAIN if self.vendor else "127.0.0.1"
        place = {"bucket": self.vendor.bucket, "region": self.vendor.region} if self.vendor else {"bucket": "material"}
        return {"kind": self.kind, "endpoint": f"https://{host}:{self.port}", **place}

    def url_of(self, key: str) -> str:
        if self.vendor:
            return f"https://{self.vendor.bucket}.{STORE_DOMAIN}:{self.port}/{quote(key)}"
        return f"https://127.0.0.1:{self.port}/material/{quote(key)}"

    def get(self, key: str) -> bytes | None:
        return self.objects.get(key)

    def serve(self, connection: socket.socket) -> None:
        with self._tls.wrap_socket(connection, server_side=True) as tls, tls.makefile("rb") as reader:
            while request := Request.read_head(reader):
                size = int(request.headers.get("content-length", 0))
                spared = self.spare_probes and "_probe" in request.path
                mode, delay, gateway = ("ok", 0, None) if spared else (self.mode, self.delay, self.gateway)
                if mode == "deaf":
                    self.hold.wait()
                request.body = reader.read(size)
                if mode == "drip":
                    _drip(tls.fileno())
                if mode == "hang":
                    reader.read()
                if mode == "reset":
                    time.sleep(delay)
                if mode in ("hang", "reset") or len(request.body) < size:
                    return
                if not self._work_for(delay):
                    mode = "slow down"
                self.throttled += mode == "slow down"
                tls.sendall(gateway or self._respond(request, mode))

    def _work_for(self, delay: float) -> bool:
        """False if it has too many requests."""
        with self._admission:
            if self.takes_at_once and len(self._working) >= self.takes_at_once:
                return False
            self._working.add(threading.get_ident())
        time.sleep(delay)
        self._working.remove(threading.get_ident())
        return True

    def _respond(self, request: Request, mode: str) -> bytes:
        self.requests[request.method] += 1
        try:
            if mode in FAULTS:
                raise Refusal(*FAULTS[mode])
            status, body, headers = self._act(request, self._key(request))
        except Refusal as refusal:
            # Like the real ones, it echoes what must not reach a log.
            echo = refusal.message or request.headers.get("authorization", "-")
            fields = {"Code": refusal.code, "Message": escape(echo), "Resource": "/", "RequestId": "request-1"}
            body = f"<Error>{''.join(f'<{name}>{text}</{name}>' for name, text in fields.items())}</Error>".encode()
            status, headers = refusal.status, {"Location": self.url_of("elsewhere")}
        headers["Date"] = formatdate(time.time() + self.clock_skew, usegmt=True)
        headers[f"x-{self.dialect}-request-id"] = "request-1"
        return http_answer(status, body, headers).removesuffix(body if request.method == "HEAD" else b"")

    def _key(self, request: Request) -> str:
        key = unquote(request.path.partition("?")[0].replace("+", " ")).removeprefix(
            "/" if self.vendor else "/material/"
        )
        if "authorization" not in request.headers and not {"X-Amz-Signature", "x-oss-signature"} & {*request.query}:
            if self.referers is not None and request.headers.get("referer") not in self.referers:
                raise Refusal(403, "AccessDenied", "You are denied by bucket referer policy.")
            if not (self.public and request.method == "GET"):
                raise Refusal(403, "AccessDenied")
        elif self.vendor:
            self._enforce(self.vendor, request, key)
        return key

    def _enforce(self, vendor: Vendor, request: Request, key: str) -> None:
        headers = request.headers
        if not headers["host"].startswith((f"{vendor.bucket}.", CUSTOM_DOMAIN)):
            raise Refusal(403, vendor.path_style_error)
        judge = Judge(vendor.bucket, vendor.region, self.keys, request, key)
        judge.as_oss() if self.kind == "oss" else judge.as_cos()
        if len(key.encode()) > vendor.longest_key:
            raise Refusal(400, "KeyTooLong")
        if request.method == "PUT":
            if "content-length" not in headers or {"transfer-encoding", "content-encoding", "if-none-match"} & {
                *headers
            }:
                raise Refusal(400, "NotImplemented")
            if headers.get("content-md5") != base64.b64encode(hashlib.md5(request.body).digest()).decode():
                raise Refusal(400, vendor.digest_error)

    def _act(self, request: Request, key: str) -> Answer:
        if request.method == "PUT" and "/_probe/" not in key:
            self.held += not self.hold.is_set()
            self.hold.wait()
            self.puts[key] += 1
            self.last_put = request
        if not self.keep_bodies:
            request.body = b""
        return self.act(request, key)
