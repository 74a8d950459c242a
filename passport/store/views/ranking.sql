WITH numbered AS (
    SELECT
        *,
        dense_rank() OVER (ORDER BY kernel_class, op, dtype, size, m, k, n) AS problem,
        ranked AND 1 = row_number() OVER (
            PARTITION BY device_id, kernel_class, op, dtype, size, m, k, n
            ORDER BY ranked DESC, latency_s, kernel, threads
        ) AS is_best
    FROM source
),
best AS (
    SELECT
        problem, device_id, low_s, high_s,
        min(latency_s) OVER (PARTITION BY problem) AS best_s,
        count(*) OVER (PARTITION BY problem ORDER BY high_s) AS as_fast
    FROM numbered
    WHERE is_best
),
ranks AS (
    -- A device is behind only those whose interval lies wholly below its own: overlaps are ties.
    SELECT this.problem, this.device_id, this.best_s, 1 + coalesce(ahead.as_fast, 0) AS rank
    FROM best AS this
    ASOF LEFT JOIN best AS ahead ON this.problem = ahead.problem AND this.low_s > ahead.high_s
)
SELECT
    numbered.* EXCLUDE (ranked, problem, low_s, high_s),
    epoch(now()) - epoch(measured_at) AS age_s,
    if(ranked, rank, NULL) AS rank,
    if(ranked, best_s / latency_s, NULL) AS rel_score
FROM numbered LEFT JOIN ranks USING (problem, device_id)
