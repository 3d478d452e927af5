-- Times are microseconds since the Unix epoch. A record that can still change is in a `live_`
-- table, which stays small; one that has ended is appended once and never touched again.

CREATE TABLE progress (sequence UBIGINT NOT NULL);
INSERT INTO progress VALUES (0);

-- It changes whenever records come or go other than from the journal.
CREATE TABLE edition AS SELECT uuid()::VARCHAR AS edition;

-- The accounts and the settings that accounting obeys, in MessagePack.
CREATE TABLE known AS SELECT NULL::BLOB AS bytes;

CREATE TABLE ended_jobs (
    id UBIGINT NOT NULL,
    attempt UINTEGER NOT NULL,
    -- 0 for the cluster's own jobs. For others, it tells apart those that have one id.
    origin UBIGINT NOT NULL,
    -- The array's id, or else the job's own.
    family UBIGINT NOT NULL,
    array_id VARCHAR NOT NULL,
    name VARCHAR NOT NULL,
    state VARCHAR NOT NULL,
    cancelled_by UINTEGER,
    exit_code UTINYINT NOT NULL,
    exit_signal UTINYINT NOT NULL,
    started BIGINT,
    ended BIGINT,
    node_list VARCHAR NOT NULL,
    nodes UINTEGER NOT NULL,
    cpus UBIGINT NOT NULL,
    memory_mb UBIGINT NOT NULL,
    gpus UBIGINT NOT NULL,
    gres VARCHAR NOT NULL,
    submit_line VARCHAR NOT NULL,
    suspended_since BIGINT,
    suspended_us UBIGINT NOT NULL,
    uid UINTEGER NOT NULL,
    gid UINTEGER NOT NULL,
    user_name VARCHAR NOT NULL,
    group_name VARCHAR NOT NULL,
    account VARCHAR NOT NULL,
    partition_name VARCHAR NOT NULL,
    submitted BIGINT NOT NULL,
    eligible BIGINT,
    -- In seconds. -1: unlimited. NULL: the partition's.
    time_limit BIGINT,
    priority UINTEGER NOT NULL,
    qos VARCHAR NOT NULL,
    reservation VARCHAR NOT NULL,
    licenses VARCHAR NOT NULL,
    billing UBIGINT NOT NULL,
    requested_billing UBIGINT NOT NULL,
    derived_exit_code UTINYINT NOT NULL,
    derived_exit_signal UTINYINT NOT NULL,
    requested_nodes UINTEGER NOT NULL,
    requested_cpus UBIGINT NOT NULL,
    requested_memory_mb UBIGINT NOT NULL,
    requested_gres VARCHAR NOT NULL,
    constraints VARCHAR NOT NULL,
    comment VARCHAR NOT NULL,
    admin_comment VARCHAR NOT NULL,
    extra VARCHAR NOT NULL,
    exclusive VARCHAR NOT NULL,
    launch_error VARCHAR NOT NULL,
    wckey VARCHAR NOT NULL,
    work_dir VARCHAR NOT NULL,
    input VARCHAR NOT NULL,
    output VARCHAR NOT NULL,
    error VARCHAR NOT NULL,
    -- Of all its steps, once it has ended.
    used_cpu_us UBIGINT,
    used_memory_bytes UBIGINT,
    used_gpu_us UBIGINT,
    used_joules UBIGINT,
    -- The journal's sequence when the row was written.
    stored UBIGINT NOT NULL
);
CREATE TABLE live_jobs AS FROM ended_jobs;
CREATE VIEW jobs AS FROM ended_jobs UNION ALL FROM live_jobs;

CREATE TABLE ended_steps (
    id UBIGINT NOT NULL,
    attempt UINTEGER NOT NULL,
    origin UBIGINT NOT NULL,
    -- -3 is the batch script; -2 and -1 are Slurm's extern and interactive steps.
    step BIGINT NOT NULL,
    tasks UINTEGER NOT NULL,
    name VARCHAR NOT NULL,
    state VARCHAR NOT NULL,
    cancelled_by UINTEGER,
    exit_code UTINYINT NOT NULL,
    exit_signal UTINYINT NOT NULL,
    started BIGINT,
    ended BIGINT,
    node_list VARCHAR NOT NULL,
    nodes UINTEGER NOT NULL,
    cpus UBIGINT NOT NULL,
    memory_mb UBIGINT NOT NULL,
    gpus UBIGINT NOT NULL,
    gres VARCHAR NOT NULL,
    submit_line VARCHAR NOT NULL,
    suspended_since BIGINT,
    suspended_us UBIGINT NOT NULL,
    -- The tasks that the figures below cover. With none, they are all zero.
    measured_tasks UINTEGER NOT NULL,
    system_us UBIGINT NOT NULL,
    cpu_khz_total UBIGINT NOT NULL,
    -- Of the nodes' processors.
    energy_joules UBIGINT,
    -- These two are sums over the JSON list that follows them, which has the figures of each GPU.
    gpu_joules UBIGINT,
    gpu_busy_us UBIGINT NOT NULL,
    gpu_usage VARCHAR,
    -- A JSON list of each figure's highest and lowest, with their tasks and nodes. DuckDB spends time on every column
    -- of every row, and these would be 48.
    extremes VARCHAR,
    rss_bytes_max UBIGINT NOT NULL,
    cpu_us_total UBIGINT NOT NULL,
    rss_bytes_total UBIGINT NOT NULL,
    virtual_bytes_total UBIGINT NOT NULL,
    pages_total UBIGINT NOT NULL,
    read_bytes_total UBIGINT NOT NULL,
    written_bytes_total UBIGINT NOT NULL,
    gpu_bytes_total UBIGINT NOT NULL,
    gpu_percent_total UBIGINT NOT NULL,
    stored UBIGINT NOT NULL
);
CREATE TABLE live_steps AS FROM ended_steps;
CREATE VIEW steps AS FROM ended_steps UNION ALL FROM live_steps;

-- What a step used on a node, in each interval that ends at `until`.
CREATE TABLE history (
    id UBIGINT NOT NULL,
    attempt UINTEGER NOT NULL,
    origin UBIGINT NOT NULL,
    step BIGINT NOT NULL,
    node VARCHAR NOT NULL,
    until BIGINT NOT NULL,
    cpu_us UBIGINT NOT NULL,
    peak_cpus FLOAT NOT NULL,
    peak_rss_bytes UBIGINT NOT NULL,
    read_bytes UBIGINT NOT NULL,
    written_bytes UBIGINT NOT NULL,
    gpu_us UBIGINT NOT NULL,
    peak_gpu_bytes UBIGINT NOT NULL,
    gpu_millijoules UBIGINT NOT NULL,
    peak_gpu_mhz UINTEGER NOT NULL,
    stored UBIGINT NOT NULL
);

-- Scripts (kind 0) and environments (1), where AccountingStoreFlags asks for them.
CREATE TABLE texts (id UBIGINT NOT NULL, uid UINTEGER NOT NULL, kind UTINYINT NOT NULL, bytes BLOB NOT NULL);

-- In the tables below, `tres` and `more` are lists of plain numbers, such as `cpu=4,mem=4000,node=1`.

-- What a job held beyond the size in its record. That is negative while it was suspended.
CREATE TABLE holdings (
    id UBIGINT NOT NULL,
    attempt UINTEGER NOT NULL,
    origin UBIGINT NOT NULL,
    held_from BIGINT NOT NULL,
    held_until BIGINT NOT NULL,
    more VARCHAR NOT NULL
);

-- All that the cluster had, until the next row's time.
CREATE TABLE capacities (since BIGINT NOT NULL, tres VARCHAR NOT NULL);

-- When a node was out of service, and had no job.
CREATE TABLE node_events (
    node VARCHAR NOT NULL,
    state VARCHAR NOT NULL,
    reason VARCHAR NOT NULL,
    user_name VARCHAR NOT NULL,
    started BIGINT NOT NULL,
    ended BIGINT,
    tres VARCHAR NOT NULL
);

-- A row for each occurrence, and a new one after each change.
CREATE TABLE reservations (
    name VARCHAR NOT NULL,
    started BIGINT NOT NULL,
    ended BIGINT NOT NULL,
    flags VARCHAR NOT NULL,
    nodes VARCHAR NOT NULL,
    admitted VARCHAR NOT NULL,
    tres VARCHAR NOT NULL
);
