-- Whole series, oldest value first. $1: their devices. $2: their keys.
SELECT series_key(r) AS key, list(epoch(measured_at) ORDER BY measured_at), list(latency_s ORDER BY measured_at)
FROM stored_measurements AS r
WHERE device_id IN (SELECT unnest($1::VARCHAR[])) AND key IN (SELECT unnest($2::UBIGINT[])) AND status = 'ok' AND NOT shared
GROUP BY key
