WITH cells AS (
    SELECT
        -- A busy or failed probe says nothing of speed, so it does not displace a verdict.
        unnest(arg_max(r, measured_at) FILTER (status IN ('ok', 'wrong'))),
        arg_max(status, measured_at) AS last_status
    FROM measurements AS r
    GROUP BY r.device_id, r.kernel_class, r.op, r.dtype, r.size, r.m, r.k, r.n, r.backend, r.kernel, r.threads
),
in_force AS (
    SELECT c.*, d.usable AND c.status = 'ok' AS ranked
    FROM cells AS c JOIN devices AS d USING (device_id)
    -- A device that lost cores no longer has the speed that it had with them.
    WHERE c.threads <= coalesce(d.cores, c.threads)
    QUALIFY revision = arg_max(revision, measured_at) OVER (PARTITION BY device_id, backend, op, kernel)
),
numbered AS (
    SELECT
        *,
        dense_rank() OVER (ORDER BY kernel_class, op, dtype, size, m, k, n) AS problem,
        ranked AND 1 = row_number() OVER (
            PARTITION BY device_id, kernel_class, op, dtype, size, m, k, n
            ORDER BY ranked DESC, latency_s, kernel, threads
        ) AS is_best
    FROM in_force
),
best AS (
    SELECT
        problem, device_id,
        latency_s - coalesce(spread_s, 0) AS low_s,
        latency_s + coalesce(spread_s, 0) AS high_s,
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
    numbered.* EXCLUDE (ranked, problem),
    epoch(now() - measured_at) AS age_s,
    if(ranked, rank, NULL) AS rank,
    if(ranked, best_s / latency_s, NULL) AS rel_score
FROM numbered LEFT JOIN ranks USING (problem, device_id)
