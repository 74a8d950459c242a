-- The benches that a Fleet starts from. After a week, one gives way to what tasks took since.
SELECT
    device_id, device_model, function, code_hash, kernel_class, dtype, size, threads, latency_s, output_bytes
FROM stored_benches AS b
WHERE latency_s IS NOT NULL AND NOT EXISTS (
    -- The device has slowed or recovered since.
    FROM states AS s
    WHERE s.device_id = b.device_id AND s.recorded_at > b.recorded_at
        AND (s.state IN ('slowed', 'degraded')) <> coalesce(s.previous IN ('slowed', 'degraded'), false)
) AND (
    epoch(now()) - epoch(recorded_at) < 7 * 86400 OR NOT EXISTS (
        FROM stored_task_runs AS t
        WHERE t.code_hash = b.code_hash AND t.device_model = b.device_model AND t.recorded_at > b.recorded_at
    )
)
-- A Fleet tells calls apart only by size. So that devices compare, all go by the arguments benched last.
QUALIFY arguments_hash = arg_max(arguments_hash, recorded_at) OVER (
        PARTITION BY function, code_hash, kernel_class, dtype, size, threads
    )
    AND 1 = row_number() OVER (
        PARTITION BY device_id, function, code_hash, kernel_class, dtype, size, threads, arguments_hash
        ORDER BY shared, recorded_at DESC
    )
ORDER BY recorded_at DESC, device_id
