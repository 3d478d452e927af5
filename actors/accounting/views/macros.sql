CREATE TEMP MACRO instant(us) AS to_timestamp(us // 1000000);
CREATE TEMP MACRO seconds_between(first, last) AS greatest(last // 1000000 - first // 1000000, 0);
CREATE TEMP MACRO step_name(step) AS
    CASE step WHEN -3 THEN 'batch' WHEN -2 THEN 'extern' WHEN -1 THEN 'interactive' ELSE step::VARCHAR END
