"""vLLM's worker for CPUs, made able to run a later stage of a pipeline without compiling the model."""

from vllm.v1.worker.cpu_worker import CPUWorker


class WarmedWorker(CPUWorker):
    def determine_available_memory(self):
        # Only a warm-up makes a stage's input buffers, and vLLM 0.32 leaves it out with --enforce-eager.
        self.model_runner.profile_run()
        return super().determine_available_memory()
