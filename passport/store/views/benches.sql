-- An `accept` of a device starts its series anew.
WITH accepts AS (SELECT device_id, recorded_at AS accepted_at FROM stored_verdicts WHERE action = 'accept'),
dated AS (
    SELECT b.*, accepted_at
    FROM stored_benches AS b ASOF LEFT JOIN accepts AS a ON b.device_id = a.device_id AND recorded_at >= accepted_at
)
SELECT
    recorded_at AS measured_at, * EXCLUDE (recorded_at, accepted_at),
    if(status = 'ok', latency_s / min(latency_s) FILTER (status = 'ok' AND NOT shared) OVER earlier, NULL) AS slowdown
FROM dated
WINDOW earlier AS (
    PARTITION BY device_id, function, revision, arguments_hash, threads, accepted_at
    ORDER BY recorded_at ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
)
