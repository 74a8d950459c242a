-- A series is one cell of one device.
CREATE MACRO IF NOT EXISTS series_key(r) AS
hash(r.device_id, r.op, r.dtype, r.size, r.m, r.k, r.n, r.backend, r.kernel, r.revision, r.threads)
;

-- A shorter run on several threads measures how soon they wake, which varies severalfold between processes.
CREATE MACRO IF NOT EXISTS tells_of_device(r) AS r.threads <= 1 OR r.latency_s >= 1e-3
;

-- Aggregates over cells `c` with a `ratio` of new latency to old. One median of them all would hide a fault that
-- slows only large problems, or only all threads. So a class has up to four, and no small cell decides one alone.
CREATE MACRO IF NOT EXISTS medians_of(c, wanted) AS [
    median(c.ratio) FILTER (wanted AND c.at_reference),
    if(count(c.ratio) FILTER (wanted AND c.telling) >= 3, median(c.ratio) FILTER (wanted AND c.telling), NULL)
]
;

CREATE MACRO IF NOT EXISTS class_medians(c) AS list_concat(medians_of(c, c.threads <= 1), medians_of(c, c.threads > 1))
;

-- The one that moved most. A slowdown beyond `bound` goes before any gain.
CREATE MACRO IF NOT EXISTS gravest(ratios, bound) AS
if(list_max(ratios) > bound OR list_max(ratios) * list_min(ratios) >= 1, list_max(ratios), list_min(ratios))
