-- Each device's best latency on each reference problem, and for a usable one the best of all over it.
SELECT device_id, kernel_class, min(latency_s) AS best_s,
    if(bool_or(ranked), min(if(bool_or(ranked), best_s, NULL)) OVER (PARTITION BY kernel_class) / best_s, NULL) AS rel_score,
    arg_min_null(doubt, latency_s) AS doubt
FROM on_reference
WHERE status = 'ok'
GROUP BY device_id, kernel_class
