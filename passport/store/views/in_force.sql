SELECT
    c.* EXCLUDE (last_at) REPLACE (
        latency_s::DOUBLE AS latency_s, round_trip_s::DOUBLE AS round_trip_s, spread_s::DOUBLE AS spread_s,
        throughput::DOUBLE AS throughput, max_rel_error::DOUBLE AS max_rel_error, d.node AS node
    ),
    d.usable AND c.status = 'ok' AS ranked
FROM cells AS c JOIN standing AS d USING (device_id)
-- A device that lost cores no longer has the speed that it had with them.
WHERE c.threads <= coalesce(d.cores, c.threads)
