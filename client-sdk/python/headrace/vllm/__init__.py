"""vLLM's plug-ins. This file imports neither vLLM nor torch, so that the modules that need only one can be used."""
