-- Seven digits are plenty on disk, but arithmetic on them should not round again.
SELECT * REPLACE (
    latency_s::DOUBLE AS latency_s, round_trip_s::DOUBLE AS round_trip_s, spread_s::DOUBLE AS spread_s,
    throughput::DOUBLE AS throughput, max_rel_error::DOUBLE AS max_rel_error
)
FROM stored_measurements
