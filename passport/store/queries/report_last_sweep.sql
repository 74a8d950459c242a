-- When the last sweep with results ended, and a later one without any. Those began after the newest result.
WITH dated AS (
    SELECT
        floor(epoch(coalesce(finished_at, started_at)))::BIGINT AS ended, finished_at IS NOT NULL AS finished,
        coalesce(started_at <= (SELECT max(last_ok_at) FROM standing), false) AS measured
    FROM sweeps
    WHERE panel NOT IN ('roll call', 'links', 'check')
)
SELECT max(ended) FILTER (measured) AS swept_at, max(ended) FILTER (finished AND NOT measured) AS swept_in_vain_at
FROM dated
