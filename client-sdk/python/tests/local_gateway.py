"""An S3 gateway for the tests to talk to."""

import contextlib
import json
import subprocess
from pathlib import Path

import boto3
import botocore.config


def command(node, *words, token=None):
    cli = Path(node.process.args[0]).with_name("headrace")
    return [cli, "--endpoint", node.options["endpoint"], "--token", token or node.options["token"], *words]


def keys_of(node, token=None):
    printed = json.loads(subprocess.check_output(command(node, "s3-credentials", "--json", token=token)))
    return printed["access_key_id"], printed["secret_access_key"]


@contextlib.contextmanager
def serving(node, *flags, token=None, under=()):
    # With the usual limit on open files, which it must raise by itself.
    words = ["prlimit", "--nofile=1024:", *command(node, "s3-gateway", "--listen", "127.0.0.1:0", *flags, token=token)]
    with subprocess.Popen([*under, *words], stdout=subprocess.PIPE, text=True) as process:
        try:
            process.address = process.stdout.readline().removeprefix("listening on ").strip()
            assert process.address, "the gateway did not start"
            yield process
        finally:
            process.kill()


def connect(url, keys, **options):
    config = botocore.config.Config(
        signature_version="s3v4", retries={"total_max_attempts": 1}, proxies={}, read_timeout=120
    )
    access, secret = keys
    options |= {"aws_access_key_id": access, "aws_secret_access_key": secret, "region_name": "us-east-1"}
    return boto3.client("s3", endpoint_url=url, config=config, **options)
