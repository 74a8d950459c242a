-- The newest $1 benches, where a bench is a function with its arguments and threads. The fastest device comes first.
WITH named AS (
    -- `code` tells apart functions that share a name.
    SELECT *, if(count(DISTINCT revision) OVER call > 1, left(code_hash, 8), NULL) AS code
    FROM latest_benches
    WINDOW call AS (PARTITION BY function, arguments_hash, threads)
),
dated AS (
    SELECT
        *, max(measured_at) OVER (PARTITION BY function, code, arguments_hash, threads) AS newest_at,
        concat_ws(' ', function, left(arguments_hash, 8), threads, code) AS bench
    FROM named
)
SELECT
    bench, function, code, arguments, left(arguments_hash, 8) AS hash, threads,
    device_id, node, device_kind, device_model, instance_type, status, reason,
    latency_s, round_trip_s, shared, slowdown, floor(epoch(measured_at))::BIGINT AS at
FROM dated
QUALIFY dense_rank() OVER (ORDER BY newest_at DESC, bench) <= $1
ORDER BY newest_at DESC, bench, status <> 'ok', round_trip_s, device_id
