SELECT
    id::BIGINT AS id,
    attempt::INTEGER AS attempt,
    origin::BIGINT AS origin,
    step_name(step) AS step,
    node,
    to_timestamp(until / 1e6) AS "until",
    cpu_us / 1e6 AS cpu_seconds_used,
    peak_cpus,
    peak_rss_bytes / 1048576 AS memory_mb_used,
    read_bytes::BIGINT AS read_bytes,
    written_bytes::BIGINT AS written_bytes,
    gpu_us / 1e6 AS gpu_seconds_used,
    peak_gpu_bytes / 1048576 AS gpu_memory_mb_used
