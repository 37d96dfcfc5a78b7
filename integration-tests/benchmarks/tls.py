"""Gets and puts through TLS, beside plain TCP."""

import argparse
from functools import partial

from cells import KIB, MIB, even
from lone_node import COPYING, start_node
from processes import output
from report import Report
from rounds import THROUGHPUT, Setup

SECONDS = 0.3
SHARE_OF_PLAIN = 0.6
MEMORY = 128 * MIB
# Each has a cell, a working set, and the percentage of puts.
LOADS = {
    "1 MiB gets x16, drive": (even(MIB, 16), 8 * MEMORY, 0),
    "1 MiB gets x16, memory": (even(MIB, 16), MEMORY // 4, 0),
    "4 KiB gets x64, memory": (even(4 * KIB, 64), MEMORY // 16, 0),
    "1 MiB puts x16": (even(MIB, 16), MEMORY // 4, 100),
}


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    cert, key = setup.scratch / "cert.pem", setup.scratch / "key.pem"
    subject = ["-subj", "/CN=benchmark", "-addext", "subjectAltName=IP:127.0.0.1"]
    output(["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", key, "-out", cert, *subject])
    files = {"HEADRACE_TLS_CERT": str(cert), "HEADRACE_TLS_KEY": str(key), "HEADRACE_TLS_CA": str(cert)}
    with start_node(setup, 16 * MEMORY, MEMORY) as plain, start_node(setup, 16 * MEMORY, MEMORY, files) as tls:
        for name in (name for name in LOADS if setup.only in name):
            cell, working_set, writes = LOADS[name]
            with plain.holding(cell, working_set) as objects, tls.holding(cell, working_set):
                flags = [*objects, "--transport=tcp", f"--writes={writes}"]
                contenders = {
                    "TCP": partial(plain.bench, cell, *flags),
                    COPYING: partial(plain.as_job.bench, cell, *flags),
                    "TLS": partial(tls.bench, cell, *flags),
                }
                results = setup.interleave(contenders, name)
            share = results["TLS"][THROUGHPUT] / results[COPYING][THROUGHPUT]
            report.judge(report.compare("TLS and TCP", name, results), f"TLS / {COPYING}", name, share, SHARE_OF_PLAIN)
