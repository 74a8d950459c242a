-- What passport.drift.tracks takes. A join would lose the order of the files, which is that of time.
SELECT
    series_key(r) AS key, epoch(measured_at) AS "at", if(status = 'ok', ln(latency_s), 'nan')::FLOAT AS value,
    threads, hash(device_id) AS device
FROM tail_measurements AS r
-- A probe that shared its device says nothing of the device itself.
WHERE status = 'wrong' OR (status = 'ok' AND NOT shared AND tells_of_device(r))
