"""MinIO on loopback, and rclone as its client."""

import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path

from processes import LOOPBACK, free_port, output, server


@dataclass(frozen=True)
class Minio:
    """The remote `minio:` of rclone."""

    env: dict[str, str]

    def credentials(self) -> dict[str, str]:
        """As other S3 clients take them."""
        names = ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY"]
        return {f"AWS_{name}": self.env[f"RCLONE_CONFIG_MINIO_{name}"] for name in names}

    def rclone(self, *words: str | int | Path) -> str:
        return output(["rclone", "--config=/dev/null", *words], self.env)


@contextmanager
def start_minio(folder: Path) -> Iterator[Minio]:
    port, user, password = free_port(), "benchmark", secrets.token_hex(16)
    settings = {"ROOT_USER": user, "ROOT_PASSWORD": password, "BROWSER": "off", "UPDATE": "off"}
    env = {"HOME": str(folder), **{f"MINIO_{name}": value for name, value in settings.items()}}
    remote = {
        "TYPE": "s3",
        "PROVIDER": "Minio",
        "ENDPOINT": f"http://{LOOPBACK}:{port}",
        "ENV_AUTH": "false",
        "ACCESS_KEY_ID": user,
        "SECRET_ACCESS_KEY": password,
    }

    def is_ready() -> bool:
        try:
            with closing(HTTPConnection(LOOPBACK, port, timeout=5)) as connection:
                connection.request("GET", "/minio/health/cluster")
                return connection.getresponse().status == HTTPStatus.OK
        except OSError:
            return False

    words = ["minio", "server", "--quiet", f"--address={LOOPBACK}:{port}", str(folder / "minio")]
    with server(words, folder / "minio.log", is_ready, env):
        yield Minio({"HOME": str(folder), **{f"RCLONE_CONFIG_MINIO_{name}": value for name, value in remote.items()}})
