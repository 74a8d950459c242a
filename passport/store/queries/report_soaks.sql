-- Each device's newest soak.
SELECT
    sweep_id, device_id, floor(epoch(measured_at))::BIGINT AS at, duration_s, burst_gflop_per_s AS burst,
    lasting_gflop_per_s AS lasting, peers_gflop_per_s AS peers, max_temperature_c,
    array_to_string(reasons, ', ') AS throttled, wrong_results AS wrong, doubt
FROM soak_peers__recent_soaks
QUALIFY 1 = row_number() OVER (PARTITION BY device_id ORDER BY measured_at DESC)
ORDER BY wrong_results DESC, lasting / burst, device_id
