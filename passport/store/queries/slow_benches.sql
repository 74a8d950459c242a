-- Functions whose newest undisturbed bench on a device was slow, and how many in a row were.
WITH telling AS (
    SELECT *, coalesce(slowdown >= 1.5, false) AS is_slow
    FROM benches SEMI JOIN latest_benches USING (function, revision, arguments_hash, threads)
    WHERE status = 'ok' AND NOT shared
        AND NOT EXISTS (
            FROM stored_verdicts AS v
            WHERE v.device_id = benches.device_id AND action = 'accept' AND recorded_at > measured_at
        )
),
slow AS (
    FROM telling
    QUALIFY measured_at > max(measured_at) FILTER (NOT is_slow) OVER (
        PARTITION BY device_id, function, revision, arguments_hash, threads
    )
)
SELECT
    device_id, function, any_value(arguments) AS arguments, count(*) AS times,
    arg_max(slowdown, measured_at) AS ratio, epoch(min(measured_at)) AS since, max(measured_at) AS last_at
FROM slow
GROUP BY device_id, function, revision, arguments_hash, threads
ORDER BY device_id, ratio DESC
