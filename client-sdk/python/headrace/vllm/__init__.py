"""vLLM's plug-ins: models at headrace:// URLs, and HeadraceConnector, which shares KV blocks.

This file imports neither vLLM nor torch, so that the modules that do not need vLLM work without it.
"""

import functools


@functools.cache
def register() -> None:
    """The entry point that vLLM calls in each of its processes."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.model_executor.model_loader import register_model_loader

    from ._loader import LOAD_FORMAT, HeadraceModelLoader
    from ._urls import accept_urls

    KVConnectorFactory.register_connector("HeadraceConnector", f"{__name__}.connector", "HeadraceConnector")
    register_model_loader(LOAD_FORMAT)(HeadraceModelLoader)
    accept_urls()
