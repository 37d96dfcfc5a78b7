"""The programs that `cargo bench` builds."""

from processes import BenchmarkError, output
from rounds import Setup


def run_built(setup: Setup, name: str, *words: str | int) -> list[str]:
    """The lines that the newest build prints."""
    builds = [path for path in setup.binaries.glob(f"build/*/*/out/{name}-*") if not path.suffix]
    if not builds:
        raise BenchmarkError(f"{setup.binaries} lacks the bench '{name}'; build it with cargo bench --no-run")
    newest = max(builds, key=lambda path: path.stat().st_mtime)
    return output([newest, *words], {"TMPDIR": str(setup.scratch)}).splitlines()
