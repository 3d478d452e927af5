CREATE VIEW usage AS SELECT
    id, attempt, origin, job_id, name, "user", account, "partition", qos, state, started, ended, elapsed_seconds,
    cpus, memory_mb, gpus,
    cpus * elapsed_seconds AS cpu_seconds,
    cpu_seconds_used,
    cpu_seconds_used / nullif(cpus * elapsed_seconds, 0) AS cpu_efficiency,
    memory_mb_used,
    memory_mb_used / nullif(memory_mb, 0) AS memory_efficiency,
    gpus * elapsed_seconds AS gpu_seconds,
    gpu_seconds_used,
    gpu_seconds_used / nullif(gpus * elapsed_seconds, 0) AS gpu_efficiency,
    energy_joules
FROM jobs WHERE started IS NOT NULL
