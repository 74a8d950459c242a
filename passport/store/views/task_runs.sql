-- Each record counts the runs since the one before, and carries the estimate as it then stood.
SELECT
    function, code_hash, kernel_class, dtype, device_model, threads, size_class,
    sum(runs)::BIGINT AS runs,
    weighted_avg(mean_s, runs) AS mean_s,
    arg_max(size, recorded_at) AS size,
    arg_max(correction, recorded_at) AS correction,
    arg_max(output_bytes, recorded_at) AS output_bytes,
    max(recorded_at) AS recorded_at
FROM stored_task_runs
GROUP BY ALL
