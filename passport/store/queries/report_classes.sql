-- Each measured class. `work` is that of its reference problem: divided by a latency, it gives a rate.
WITH rates AS (
    SELECT kernel_class, median(throughput * latency_s) AS work, mode(throughput_unit) AS unit
    FROM on_reference
    WHERE status = 'ok'
    GROUP BY ALL
)
SELECT kernel_class AS name, reference_size, work, unit
FROM classes SEMI JOIN (FROM in_force WHERE status = 'ok') USING (kernel_class) LEFT JOIN rates USING (kernel_class)
ORDER BY name
