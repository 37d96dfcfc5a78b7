"""MinIO, and rclone as its client."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path

from processes import Server, free_port, output
from rounds import Setup


@dataclass(frozen=True)
class Minio:
    """The remote `minio:` of rclone."""

    server: Server
    env: dict[str, str]

    def credentials(self) -> dict[str, str]:
        """As other S3 clients take them."""
        names = ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY"]
        return {f"AWS_{name}": self.env[f"RCLONE_CONFIG_MINIO_{name}"] for name in names}

    def rclone(self, *words: str | int | Path) -> str:
        return output(["rclone", "--config=/dev/null", *words], self.env)

    def publish(self, file: Path) -> str:
        """Stores a file of MinIO's own host as `data/large`, and returns a signed URL for it."""
        upload = ["copyto", str(file), "minio:data/large", "--s3-chunk-size=64M", "--s3-disable-checksum"]
        unchecked = ["--ignore-checksum", "--s3-use-unsigned-payload=true"]
        self.server.host.output(["rclone", "--config=/dev/null", *upload, *unchecked], self.env)
        return self.rclone("link", "--expire=1d", "minio:data/large").strip()

    def leave_page_cache(self) -> None:
        drop = ["find", self.server.host.folder / "minio/data", "-type", "f", "-exec", sys.executable, "-Sc"]
        script = (
            "import os, sys\nfor it in sys.argv[1:]: os.posix_fadvise(os.open(it, 0), 0, 0, os.POSIX_FADV_DONTNEED)"
        )
        self.server.host.output([*map(str, drop), script, "{}", "+"])


@contextmanager
def start_minio(setup: Setup) -> Iterator[Minio]:
    host, folder = setup.host, setup.host.folder
    port, user, password = free_port(), "benchmark", secrets.token_hex(16)
    settings = {"ROOT_USER": user, "ROOT_PASSWORD": password, "BROWSER": "off", "UPDATE": "off"}
    # By default a deleted object keeps its space for minutes.
    settings["API_DELETE_CLEANUP_INTERVAL"] = "1s"
    env = {"HOME": str(folder), **{f"MINIO_{name}": value for name, value in settings.items()}}
    remote = {
        "TYPE": "s3",
        "PROVIDER": "Minio",
        "ENDPOINT": f"http://{host.address}:{port}",
        "ENV_AUTH": "false",
        "ACCESS_KEY_ID": user,
        "SECRET_ACCESS_KEY": password,
    }

    def is_ready() -> bool:
        try:
            with closing(HTTPConnection(host.address, port, timeout=5)) as connection:
                connection.request("GET", "/minio/health/cluster")
                return connection.getresponse().status == HTTPStatus.OK
        except OSError:
            return False

    words = ["minio", "server", "--quiet", f"--address={host.address}:{port}", str(folder / "minio")]
    with host.serve("minio", words, is_ready, env) as server:
        yield Minio(
            server, {"HOME": str(folder), **{f"RCLONE_CONFIG_MINIO_{name}": value for name, value in remote.items()}}
        )
