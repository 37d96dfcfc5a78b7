"""Gets and puts through TLS, beside plain TCP."""

import argparse
from dataclasses import replace
from functools import partial

from lone_node import start_node
from processes import output
from rounds import MIB, THROUGHPUT, Setup, Target, interleave, judge, print_table

SHARE_OF_PLAIN = 0.6
MEMORY = 128 * MIB
# Each is the flags of `headrace bench`. The first comes mostly from the drive, and the next two from memory.
LOADS = {
    "1 MiB gets x16, drive": ["--size=1MiB", "--depth=16", f"--working-set={4 * MEMORY}"],
    "1 MiB gets x16, memory": ["--size=1MiB", "--depth=16", f"--working-set={MEMORY // 4}"],
    "4 KiB gets x64, memory": ["--size=4KiB", "--depth=64", f"--working-set={MEMORY // 16}"],
    "1 MiB puts x16": ["--size=1MiB", "--depth=16", f"--working-set={MEMORY // 4}", "--writes=100"],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=int, default=2, help="the length of one measurement")
    parser.add_argument("--only", default="", metavar="TEXT", help="measure only the loads whose names hold this")


def run(setup: Setup, arguments: argparse.Namespace) -> bool:
    cert, key = setup.scratch / "cert.pem", setup.scratch / "key.pem"
    subject = ["-subj", "/CN=benchmark", "-addext", "subjectAltName=IP:127.0.0.1"]
    output(["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", key, "-out", cert, *subject])
    files = {"HEADRACE_TLS_CERT": str(cert), "HEADRACE_TLS_KEY": str(key), "HEADRACE_TLS_CA": str(cert)}
    other = replace(setup, scratch=setup.scratch / "tls")
    other.scratch.mkdir()
    targets = []
    with start_node(setup, 16 * MEMORY, MEMORY) as plain, start_node(other, 16 * MEMORY, MEMORY, files) as tls:
        for name in (name for name in LOADS if arguments.only in name):
            flags = [*LOADS[name], "--transport=tcp", f"--duration={arguments.seconds}s"]
            results = interleave({"TCP": partial(plain.bench, flags), "TLS": partial(tls.bench, flags)}, setup.rounds)
            print_table(name, results)
            share = results["TLS"][THROUGHPUT] / results["TCP"][THROUGHPUT]
            targets.append(Target(f"{name}: TLS / TCP", share, SHARE_OF_PLAIN))
    return judge(targets)
