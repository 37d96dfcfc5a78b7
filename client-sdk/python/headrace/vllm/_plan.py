"""What the scheduler's half of the connector and the workers' halves tell each other."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata, KVConnectorMetadata


@dataclass
class Greeting(KVConnectorHandshakeMetadata):
    """From each worker, at start."""

    key_prefix: str


@dataclass
class Blocks:
    """Consecutive blocks of a request: their names in the bucket, and their numbers in the engine."""

    names: list[str]
    ids: list[int]


@dataclass
class Plan(KVConnectorMetadata):
    """To every worker, for one step. All of it is by request id."""

    loads: dict[str, Blocks] = field(default_factory=dict)
    # These are complete once the step's forward pass is.
    saves: dict[str, Blocks] = field(default_factory=dict)
    # Their blocks are someone else's from this step on.
    preempted: set[str] = field(default_factory=set)
    # They keep their blocks until every worker has reported that their saves have ended.
    finished: set[str] = field(default_factory=set)
