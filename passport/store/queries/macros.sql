-- A series is one cell of one device.
CREATE MACRO IF NOT EXISTS series_key(r) AS
hash(r.device_id, r.op, r.dtype, r.size, r.m, r.k, r.n, r.backend, r.kernel, r.revision, r.threads)
;

-- A shorter run on several threads measures how soon they wake, which varies severalfold between processes.
CREATE MACRO IF NOT EXISTS tells_of_device(r) AS r.threads <= 1 OR r.latency_s >= 1e-3
