"""The settings that are tuned, and their place in a config."""

from typing import NamedTuple

from serve_app.config.model_config import ModelConfig, runs_on

THREAD_PARAMETERS = {
    "onnxruntime": "intra_op_thread_count",
    "pytorch": "INTRA_OP_THREAD_COUNT",
    "tensorflow": "TF_NUM_INTRA_THREADS",
    "openvino": "INFERENCE_NUM_THREADS",
    "fil": "cpu_nthread",
}


class Candidate(NamedTuple):
    batch_size: int
    """The most rows that are gathered from several requests. 0 if none are."""
    queue_delay_us: int
    instances: int
    threads: int
    """Of the runtime. 0 leaves it to the runtime."""

    @classmethod
    def of(cls, config: ModelConfig) -> "Candidate":
        batching, threads = config.dynamic_batching, ""
        size = max(batching.preferred_batch_size, default=config.max_batch_size)
        if (key := THREAD_PARAMETERS.get(runs_on(config))) and key in config.parameters:
            threads = config.parameters[key].string_value.strip()
        return cls(
            size if config.HasField("dynamic_batching") else 0,
            batching.max_queue_delay_microseconds,
            config.instance_group[0].count,
            int(threads) if threads.isdigit() else 0,
        )

    def apply(self, config: ModelConfig, current: "Candidate", max_batch_size: int) -> None:
        """Write what differs from `current`. No request that fits the model now is shut out."""
        if self[:2] != current[:2]:
            config.max_batch_size = max(max_batch_size, self.batch_size)
            config.dynamic_batching.preferred_batch_size[:] = [self.batch_size]
            config.dynamic_batching.max_queue_delay_microseconds = self.queue_delay_us
        if self.instances != current.instances:
            groups = config.instance_group
            (groups[0] if groups else groups.add()).count = self.instances
        if self.threads != current.threads:
            key = THREAD_PARAMETERS[runs_on(config)]
            config.parameters[key].string_value = str(self.threads)

    def __str__(self) -> str:
        batches = f"batch {self.batch_size}, delay {self.queue_delay_us} µs"
        threads = f", threads {self.threads}" if self.threads else ""
        return (
            f"{batches if self.batch_size else 'no batches'}, instances {self.instances}{threads}"
        )
