SELECT
    op, dtype, size, m, k, n, device_id, backend, kernel, revision, threads,
    latency_s, coalesce(spread_s, 0), coalesce(max_rel_error, 0), false, doubt, low_s, high_s
FROM in_force
WHERE status = 'ok'
