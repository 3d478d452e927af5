SELECT
    node,
    state,
    reason,
    user_name AS "user",
    instant(started) AS started,
    instant(ended) AS ended,
    seconds_between(started, coalesce(ended, moment())) AS seconds,
    regexp_extract(tres, '^cpu=(\d+)', 1)::BIGINT AS cpus
