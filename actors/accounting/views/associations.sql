CREATE TEMP TABLE associations (
    id BIGINT,
    account VARCHAR,
    parent VARCHAR,
    "user" VARCHAR,
    "partition" VARCHAR,
    shares BIGINT,
    priority BIGINT,
    qos VARCHAR,
    default_qos VARCHAR,
    is_default BOOLEAN
)
