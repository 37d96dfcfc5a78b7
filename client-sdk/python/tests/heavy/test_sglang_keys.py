"""A page is a hit only for an engine that would compute the same bytes."""

import operator
import types
from unittest import mock

import pytest
import torch
from sglang.srt.managers import io_struct
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components import weight_updater
from sglang.srt.mem_cache.hicache_storage import PoolTransfer
from sglang.srt.runtime_context import get_context
from sglang_parts import EXTRA_CONFIG, mamba_host_pool, mha_host_pool, mla_host_pool, process, slots, storage

from headrace import _sglang_flags, _sglang_weights

KEYS = ["hash-a", "hash-b"]
EAGLE = {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": "draft"}


@pytest.fixture
def options(node):
    return {"bucket": node.new_bucket(immutable=True), "time_limit": 60, **node.options}


def store(backend):
    return all(backend.batch_set_v1(KEYS, slots(0, 1)))


def hits(backend):
    """Whether a lookup and a read find the pages. The two must agree."""
    found = backend.batch_exists(KEYS)
    assert backend.batch_get_v1(KEYS, slots(2, 3)) == [found == 2] * 2
    return found == 2


def started(options, pool=None, settings=None, **flags):
    with process(**flags):
        return storage(mha_host_pool(**pool or {}), **options | (settings or {}))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"settings": {"namespace": "new-weights"}}),
        ({}, {"settings": {"model": "other"}}),
        ({}, {"settings": {"tp_rank": 1}}),
        ({}, {"settings": {"extra_backend_tag": "tag"}}),
        ({}, {"pool": {"layout": "layer_first"}}),
        ({}, {"pool": {"dtype": torch.float16}}),
        ({}, {"pool": {"heads": 2}}),
        ({}, {"pool": {"draft_layers": 1}}),
        ({"pool": {"layers": 3}}, {"pool": {"draft_layers": 1}}),
        ({}, EAGLE),
        (EAGLE, EAGLE | {"speculative_draft_model_path": "other"}),
        (
            {"pool": {"dtype": torch.float8_e4m3fn}, "kv_cache_dtype": "fp8_e4m3"},
            {"pool": {"dtype": torch.float8_e5m2}, "kv_cache_dtype": "fp8_e5m2"},
        ),
        ({}, {"model_path": "other"}),
        ({}, {"revision": "v2"}),
        ({}, {"weight_version": "2"}),
        ({}, {"load_format": "dummy"}),
        ({}, {"quantization": "fp8"}),
        ({}, {"quantization_param_path": "scales.json"}),
        ({}, {"json_model_override_args": '{"rope_theta": 1000000}'}),
        ({}, {"attention_backend": "trtllm_mha"}),
    ],
    ids=str,
)
def test_other_bytes_are_a_miss(options, ours, theirs):
    assert store(started(options, **ours))
    assert not hits(started(options, **theirs))
    assert hits(started(options, **ours))


def test_speed_and_capacity_do_not_change_a_key(options):
    assert store(started(options))
    assert hits(started(options, {"pages": 20}, port=1234, load_format="safetensors", mem_fraction_static=0.5))


def test_the_ranks_of_an_mla_model_share_their_pages(options):
    with process():
        assert store(storage(mla_host_pool(), **options))
        assert hits(storage(mla_host_pool(), tp_rank=1, **options))


def test_copied_pages_and_pages_in_place_stay_apart(options):
    assert store(started(options, {"layout": "layer_first"}))
    assert started(options, {"layout": "layer_first"}, {"interface_v1": 0}).batch_exists(KEYS) == 0


def test_states_of_another_type_are_a_miss(options):
    state = PoolTransfer("mamba", torch.tensor([0]), keys=KEYS[:1])
    ours, theirs = (
        started(options, settings={"further_pools": {"mamba": mamba_host_pool(dtype)}})
        for dtype in (torch.bfloat16, torch.float16)
    )
    assert ours.batch_set_v2([state]) == ours.batch_get_v2([state]) == {"mamba": [True]}
    assert theirs.batch_get_v2([state]) == {"mamba": [False]}


def test_sglang_has_every_flag_that_a_key_covers():
    with process():
        for group, flags in _sglang_flags.FLAGS.items():
            assert operator.attrgetter(*flags)(get_context().config_bag(group)) != ()


def test_it_does_not_start_without_a_namespace(options):
    with mock.patch.dict(EXTRA_CONFIG), pytest.raises(ValueError, match='needs a "namespace"'):
        del EXTRA_CONFIG["namespace"]
        started(options)


def test_it_does_not_start_if_updates_would_go_unseen(options):
    started(options)
    with mock.patch.object(_sglang_weights, "_is_registered", False), pytest.raises(ValueError, match="SGLANG_PLUGINS"):
        started(options)
    with mock.patch.object(Scheduler, "flush_cache", lambda _: True), pytest.raises(ValueError, match="could not hook"):
        started(options)
    with mock.patch.object(_sglang_weights, "__version__", "1.1.0"), pytest.raises(ValueError, match="SGLang 1.0.x"):
        started(options)


class Server:
    """SGLang's own updater and the scheduler's own flush, around a model runner that only pretends to load."""

    def __init__(self):
        # It has served requests since its start.
        self.scheduler = scheduler = mock.MagicMock(forward_ct=10, uocr_runtime=None)
        scheduler.request_lists.return_value = {}
        for method in ("flush_cache", "record_weight_version_change"):
            setattr(scheduler, method, types.MethodType(getattr(Scheduler, method), scheduler))
        self.loader = mock.Mock(**{"load_rejection.return_value": None, "end_weight_update.return_value": None})
        self.loads_succeed(True)
        worker = mock.Mock()
        worker.weight_update_runners.return_value = [("target", mock.Mock(weight_updater=self.loader))]
        self.updater = weight_updater.SchedulerWeightUpdaterManager(
            tp_worker=worker,
            draft_worker=None,
            memory_saver_adapter=None,
            flush_cache=scheduler.flush_cache,
            is_fully_idle=scheduler.is_fully_idle,
            scheduler=scheduler,
        )

    def loads_succeed(self, success):
        for name in ("update_weights_from_disk", "update_weights_from_ipc", "update_weights_from_tensor"):
            getattr(self.loader, name).return_value = success, ""
        self.loader.load_weights_from_distributed.return_value = success, ""

    def serve(self):
        self.scheduler.forward_ct += 1

    def flush(self):
        return self.scheduler.flush_cache(empty_cache=False)

    def set_version(self, version):
        Scheduler.handle_update_weight_version(
            self.scheduler, io_struct.UpdateWeightVersionReqInput(new_version=version)
        )

    def from_disk(self, **fields):
        return self.updater.update_weights_from_disk(io_struct.UpdateWeightFromDiskReqInput(model_path="", **fields))

    def from_ipc(self, **fields):
        return self.updater.update_weights_from_ipc(io_struct.UpdateWeightsFromIPCReqInput(zmq_handles={}, **fields))

    def begin(self):
        return self.updater.begin_weight_update(io_struct.BeginWeightUpdateReqInput())

    def end(self):
        return self.updater.end_weight_update(io_struct.EndWeightUpdateReqInput())

    def tensors(self, **fields):
        fields |= {"serialized_named_tensors": [], "load_format": "flattened_bucket"}
        return self.updater.update_weights_from_tensor(io_struct.UpdateWeightsFromTensorReqInput(**fields))

    def from_tensors(self, **fields):
        assert self.begin().success and self.tensors(**fields).success and self.tensors(**fields).success
        return self.end()

    def from_trainer(self, **fields):
        request = io_struct.UpdateWeightsFromDistributedReqInput(names=[], dtypes=[], shapes=[], **fields)
        assert self.begin().success and self.updater.update_weights_from_distributed(request).success
        return self.end()


@pytest.fixture
def server():
    alone = {"control_request_barrier": mock.DEFAULT, "control_request_all_gather_object": lambda own: [own]}
    with process(), mock.patch.multiple(weight_updater, get_parallel=mock.DEFAULT, **alone):
        yield Server()


@pytest.fixture
def backend(server, options):
    backend = storage(mha_host_pool(), **options)
    assert store(backend) and hits(backend)
    return backend


def is_off(backend):
    return not store(backend) and not hits(backend)


def is_on_and_empty(backend):
    return not hits(backend) and store(backend) and hits(backend)


UPDATES = [Server.from_disk, Server.from_ipc, Server.from_tensors, Server.from_trainer]


@pytest.mark.parametrize("update", UPDATES)
def test_new_weights_get_new_pages_which_their_other_engines_share(server, backend, options, update):
    assert update(server, weight_version="2").success
    assert not hits(started(options, weight_version="2"))
    assert is_on_and_empty(backend)
    assert hits(started(options, weight_version="2"))


@pytest.mark.parametrize("update", UPDATES)
def test_weights_without_a_version_share_nothing_until_they_have_one(server, backend, update, caplog):
    assert update(server).success
    assert is_off(backend) and "give them a new weight_version" in caplog.text
    server.set_version("2")
    assert is_on_and_empty(backend)


def test_a_version_names_only_one_set_of_weights(server, backend):
    assert server.from_disk(weight_version="2").success and store(backend)
    for used in ("2", "default"):
        assert server.from_disk(weight_version=used).success
        assert is_off(backend)


def test_a_version_that_is_set_ahead_of_its_update_names_nothing(server, options):
    server.set_version("2")
    backend = storage(mha_host_pool(), **options)
    assert store(backend)
    assert hits(started(options)) and not hits(started(options, weight_version="2"))
    assert server.from_disk().success
    assert is_off(backend)


def test_an_update_before_the_back_end_is_attached_counts(server, options):
    assert store(started(options))
    assert server.from_disk().success
    assert is_off(storage(mha_host_pool(), **options))


def test_nothing_is_shared_during_an_update(server, backend):
    assert server.begin().success
    assert is_off(backend)
    assert server.tensors(weight_version="2").success and not server.begin().success
    assert is_off(backend)


def test_old_pages_in_the_engine_do_not_get_the_new_version(server, backend, caplog):
    assert server.from_disk(weight_version="2", flush_cache=False).success
    assert is_off(backend) and "/flush_cache" in caplog.text
    server.scheduler.is_fully_idle.return_value = False
    assert not server.flush() and is_off(backend)
    server.scheduler.is_fully_idle.return_value = True
    assert server.flush() and is_on_and_empty(backend)


@pytest.mark.parametrize("meanwhile", ["nothing", "a forward pass", "a read"])
def test_a_flush_before_the_update_is_enough_if_the_cache_stays_empty(server, backend, meanwhile):
    assert server.flush()
    if meanwhile == "a forward pass":
        server.serve()
    if meanwhile == "a read":
        assert hits(backend)
    assert server.from_tensors(weight_version="2", flush_cache=False).success
    assert is_on_and_empty(backend) if meanwhile == "nothing" else is_off(backend)


def test_pages_of_half_updated_weights_do_not_get_the_new_version(server, backend):
    assert server.begin().success and server.tensors(weight_version="2").success
    server.serve()
    assert server.tensors(flush_cache=False).success and server.end().success
    assert is_off(backend)


def test_a_failed_update_does_not_get_its_version(server, backend):
    assert server.begin().success and server.tensors(weight_version="2").success
    server.loads_succeed(False)
    assert not server.tensors(weight_version="2").success
    assert server.end().success and server.flush() and is_off(backend)
    server.loads_succeed(True)
    assert server.from_tensors(weight_version="3").success and is_on_and_empty(backend)


def test_a_call_outside_an_update_changes_nothing(server, backend):
    assert not server.tensors(weight_version="2").success and not server.end().success
    assert hits(backend)


def test_every_call_of_the_updater_that_loads_weights_is_hooked():
    loading = {name for name in vars(weight_updater.SchedulerWeightUpdaterManager) if name.startswith("update_weights")}
    assert len(loading) == 4 and {f"{_sglang_weights.UPDATER}.{name}" for name in loading} <= set(_sglang_weights.HOOKS)
