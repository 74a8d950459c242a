-- What passport.drift.tracks takes, from the rows that the summary does not account for.
WITH accepted AS (SELECT device_id, epoch(recorded_at) AS accepted_at FROM stored_verdicts WHERE action = 'accept'),
clean AS (
    SELECT series_key(r) AS key, epoch(measured_at) AS "at", device_id, device_kind = 'gpu' AS is_gpu,
        if(status = 'ok', ln(latency_s), 'nan')::FLOAT AS value
    FROM tail_measurements AS r
    -- A probe that shared its device says nothing of the device itself.
    WHERE status = 'wrong' OR (status = 'ok' AND NOT shared)
)
SELECT key, "at", value, is_gpu, coalesce(list_max(list_filter(times, lambda t: t < "at")), 0) AS accepted_at
FROM clean LEFT JOIN (SELECT device_id, list(accepted_at) AS times FROM accepted GROUP BY ALL) USING (device_id)
