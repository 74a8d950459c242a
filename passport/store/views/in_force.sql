SELECT
    c.* EXCLUDE (last_at) REPLACE (
        latency_s::DOUBLE AS latency_s, round_trip_s::DOUBLE AS round_trip_s, spread_s::DOUBLE AS spread_s,
        throughput::DOUBLE AS throughput, max_rel_error::DOUBLE AS max_rel_error, d.node AS node
    ),
    CASE
        WHEN c.status <> 'ok' THEN NULL
        WHEN c.shared THEN 'shared'
        WHEN c.spread_s > 0.2 * c.latency_s OR c.samples < 3 THEN 'unsteady'
        WHEN c.measured_at < d.stale_before THEN 'old'
    END AS doubt,
    -- Where the true latency may lie. Another process only ever slows a run, and may do so severalfold.
    (c.latency_s::DOUBLE - coalesce(c.spread_s, 0)) / if(c.shared, 4, 1) AS low_s,
    c.latency_s::DOUBLE + coalesce(c.spread_s, 0) AS high_s,
    d.usable AND c.status = 'ok' AND NOT (d.fails_in_part AND c.last_status = 'failed') AS ranked
FROM cells AS c JOIN standing AS d USING (device_id)
-- A device that lost cores no longer has the speed that it had with them.
WHERE c.threads <= coalesce(d.cores, c.threads)
